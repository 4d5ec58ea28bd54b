// Runs a grid, with each CUDA thread as a user-level thread that has its own stack, and watches it.
//
// Kernels are compiled with -fsanitize=thread, only so that every load and store calls a hook. The
// hooks are ours. They know CUDA's rules, so a race is found whether or not it changes a result.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>
#include <vector>

#include "machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
emulator::Profile emulator_profile;

alignas(128) uint4 dynamic_shared[emulator::kMostShared / sizeof(uint4)];

namespace emulator {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kStack = 64 << 10;
char* const shared = reinterpret_cast<char*>(dynamic_shared);

enum State { kAtShuffle, kAtBarrier, kDone };

struct Thread {
  jmp_buf start, resume;
  bool started, watched;
  State state;
  int line, mask;
  uint64_t sent, received;
};

// Who last used four bytes of shared memory, and between which barriers.
struct Use {
  uint64_t written, read;
  int writer, reader;  // a reader of -1 stands for several
};

Thread threads[kMostThreads];
char stacks[kMostThreads][kStack];
Use uses[kMostShared / 4];
jmp_buf scheduler, abandon;
Thread* running;
const std::function<void()>* body;
size_t shared_bytes;
int device;
uint64_t phase, first_phase;    // barriers and blocks so far, and when this block began
uint32_t serial, first_serial;  // threads before this block, and before this launch

struct Access {
  uintptr_t address;
  size_t size;
  int lane;
};
// By warp, place in the code, and how often the thread has been there.
std::map<std::tuple<int, void*, int>, std::vector<Access>> accesses;
std::map<std::pair<int, void*>, int> visits;

[[noreturn]] void fault(const char* what, long detail = 0) {
  char message[200];
  const int length = snprintf(message, sizeof message, what, detail);
  snprintf(message + length, sizeof message - length, " (block %u, thread %u)", blockIdx.x,
           threadIdx.x);
  running = nullptr;
  report(message);
  _longjmp(abandon, 1);
}

void pause(State state, int line) {
  running->state = state, running->line = line;
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

void thread_main() {
  if (!_setjmp(running->start)) _longjmp(scheduler, 1);
  (*body)();
  pause(kDone, 0);
}

void make_thread(int i) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[i], 0, kStack};
  makecontext(&context, thread_main, 0);
  running = &threads[i];
  if (!_setjmp(scheduler)) setcontext(&context);
  running = nullptr;
}

__attribute__((noinline)) void step(int i) {
  threadIdx.x = i;
  running = &threads[i];
  if (!_setjmp(scheduler))
    _longjmp(std::exchange(running->started, true) ? running->resume : running->start, 1);
  running = nullptr;
}

// Until all of its lanes are at a barrier or done.
void run_warp(int first) {
  const int count = std::min<int>(kWarp, blockDim.x - first);
  Thread* const lanes = threads + first;
  for (;;) {
    for (int lane = 0; lane < count; ++lane) step(first + lane);
    const Thread* waiting =
        std::find_if(lanes, lanes + count, [](Thread& t) { return t.state == kAtShuffle; });
    if (waiting == lanes + count) return;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (lane >= count || lanes[lane].state != kAtShuffle || lanes[lane].line != waiting->line)
        fault("not every lane takes part in the shuffle at line %ld", waiting->line);
      lanes[lane].received = lanes[(lane ^ lanes[lane].mask) % kWarp].sent;
    }
  }
}

void run_block() {
  first_phase = ++phase;
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].started = threads[i].watched = false;
  for (bool done = false; !done; ++phase) {
    for (unsigned first = 0; first < blockDim.x; first += kWarp) run_warp(first);
    for (unsigned i = 0; i < blockDim.x; ++i) {
      if (threads[i].line != threads[0].line)
        fault("not every thread reaches the barrier at line %ld",
              std::max(threads[i].line, threads[0].line));
    }
    done = threads[0].state == kDone;
  }
  serial += blockDim.x;
}

void check_shared(size_t offset, size_t size, bool write) {
  if (offset + size > shared_bytes) fault("byte %ld is outside the block's shared memory", offset);
  const int me = threadIdx.x;
  for (Use* use = uses + offset / 4; use <= uses + (offset + size - 1) / 4; ++use) {
    if ((use->written == phase && use->writer != me) ||
        (write && use->read == phase && use->reader != me))
      fault("a race in shared memory at byte %ld: a barrier is missing", offset);
    if (write) {
      use->written = phase, use->writer = me;
    } else {
      if (use->written < first_phase) fault("byte %ld of shared memory was never written", offset);
      use->reader = use->read == phase && use->reader != me ? -1 : me, use->read = phase;
    }
  }
}

void check_global(const char* address, size_t size, bool write) {
  const Allocation* found = allocation_at(address);
  if (!found || address + size > found->data + found->bytes)
    fault("an access of %ld bytes is outside every allocation", size);
  if (found->device != device) fault("the memory is on device %ld", found->device);
  const uint32_t me = serial + threadIdx.x + 1;
  uint32_t* writers = found->writers + (address - found->data);
  for (size_t i = 0; i < size; ++i) {
    if (writers[i] > first_serial && writers[i] != me)
      fault("a race in global memory at byte %ld", address - found->data);
    if (write) writers[i] = me;
  }
}

bool within(const void* address, const void* begin, size_t bytes) {
  return uintptr_t(address) - uintptr_t(begin) < bytes;
}

void access(const void* address, size_t size, bool write, void* place) {
  if (!running || !running->watched || within(address, stacks[threadIdx.x], kStack)) return;
  if (address == &threadIdx || address == &blockIdx || address == &blockDim || address == &gridDim)
    return;
  if (size <= 16 && uintptr_t(address) % size) fault("an access of %ld bytes is not aligned", size);
  within(address, shared, kMostShared)
      ? check_shared(static_cast<const char*>(address) - shared, size, write)
      : check_global(static_cast<const char*>(address), size, write);
  if (emulator_options.profile) {
    accesses[{threadIdx.x / kWarp, place, visits[{threadIdx.x, place}]++}].push_back(
        {uintptr_t(address), size, int(threadIdx.x % kWarp)});
  }
}

void profile_block() {
  Profile& worst = emulator_profile;
  for (const auto& [key, warp] : accesses) {
    const size_t size = warp[0].size;
    if (within(reinterpret_cast<void*>(warp[0].address), shared, kMostShared)) {
      std::map<std::pair<int, int>, std::set<uintptr_t>> words;  // 128 bytes are served at a time
      for (const Access& a : warp)
        words[{a.lane * size / 128, a.address / 4 % 32}].insert(a.address);
      for (const auto& [bank, set] : words)
        worst.bank_turns = std::max<double>(worst.bank_turns, set.size());
    } else {
      std::set<uintptr_t> sectors;
      for (const Access& a : warp) sectors.insert(a.address / 32);
      worst.sectors = std::max(worst.sectors, 32.0 * sectors.size() / (warp.size() * size));
      worst.narrowest = std::min<double>(worst.narrowest, size);
    }
  }
  accesses.clear(), visits.clear();
}

}  // namespace

void enter_kernel(unsigned most_threads) {
  if (blockDim.x > most_threads)
    fault("the launch is above its bound of %ld threads", most_threads);
  running->watched = true;
}

void barrier(int line) {
  if (line != emulator_options.dropped_barrier) pause(kAtBarrier, line);
}

uint64_t exchange(unsigned lanes, uint64_t value, int mask, int line) {
  if (lanes != ~0u) fault("only shuffles of whole warps are emulated");
  running->sent = value, running->mask = mask;
  pause(kAtShuffle, line);
  return running->received;
}

void run_grid(const cudaLaunchConfig_t& config, int on, const std::function<void()>& thread) {
  static unsigned made = 0;
  while (made < config.blockDim.x) make_thread(made++);
  gridDim = config.gridDim, blockDim = config.blockDim, shared_bytes = config.dynamicSmemBytes;
  body = &thread, device = on, first_serial = serial;
  if (_setjmp(abandon)) return void(serial += blockDim.x);
  // Backwards, so that a block which reads what an earlier one writes cannot be right by luck.
  const unsigned last = emulator_options.last_blocks, count = last ? last : gridDim.x;
  for (unsigned i = 0; i < count && i < gridDim.x; ++i) {
    blockIdx.x = gridDim.x - 1 - i;
    run_block();
    profile_block();
  }
}

}  // namespace emulator

#define HOOK(name, size, write, ...)                                     \
  extern "C" void __tsan_##name(const void* address, ##__VA_ARGS__) {    \
    emulator::access(address, size, write, __builtin_return_address(0)); \
  }
#define HOOKS(size) HOOK(read##size, size, false) HOOK(write##size, size, true)
HOOKS(1)
HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) HOOK(read_range, size, false, size_t size)
    HOOK(write_range, size, true, size_t size) extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void*, void*) {}
