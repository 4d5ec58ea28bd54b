// Several threads call an op that takes scratch memory inside parallel_for.
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include "opweld/runtime.h"

void call(const opweld_function* function, int64_t bytes) {
  float x = 0;
  int64_t y[32];
  opweld_tensor tensor{&x, {OPWELD_DEVICE_CPU, 0}, 0, {OPWELD_CODE_FLOAT, 32, 1}};
  const opweld_arg input{&tensor, 1};
  const opweld_value attrs[] = {opweld_int(bytes), opweld_int(16)};
  opweld_request request{sizeof request, &input, 1, 2, attrs};
  request.host = y;
  request.allocate = [](void* y, int32_t, opweld_tensor* output) { return output->data = y, 0; };
  assert(opweld_call(function, &request) == OPWELD_OK);
}

int main(int, char** argv) {
  const opweld_function* function = opweld_find(opweld_open(argv[1]), "Take");
  std::vector<std::thread> threads;
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([=] {
      for (int i = 0; i < 100; ++i) call(function, 1 << i % 18);
    });
  }
  for (std::thread& thread : threads) thread.join();
  opweld_scratch_counts counts{sizeof counts};
  opweld_scratch_stats({OPWELD_DEVICE_CPU, 0}, &counts);
  printf("%d %d\n", counts.allocations >= 4 * 100, int(counts.in_use));
}
