#include <algorithm>

#include "serving.ops.h"

using opweld::StridedIn, opweld::StridedInOut;

// `layout rows` promises that the last stride is 1. The other strides can be anything.
template <class Tensor>
auto* row(Tensor tensor, int64_t index, int64_t head) {
  return tensor.data() + index * tensor.stride(0) + head * tensor.stride(1);
}

template <class T>
void write_cache(opweld::Context& ctx, StridedInOut<T> key_cache, StridedInOut<T> value_cache,
                 StridedIn<T> key, StridedIn<T> value, opweld::In<int64_t> slots) {
  const int64_t tokens = key.size(0), heads = key.size(1);
  const int64_t per_head = std::max<int64_t>(1, tokens * (key.size(2) + value.size(2)));
  // The threads divide the heads, not the tokens, so a repeated slot is no race.
  ctx.parallel_for(heads, /*grain=*/65536 / per_head, [&](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t slot = slots[token];
      if (slot == -1) continue;
      for (int64_t head = begin; head < end; ++head) {
        std::copy_n(row(key, token, head), key.size(2), row(key_cache, slot, head));
        std::copy_n(row(value, token, head), value.size(2), row(value_cache, slot, head));
      }
    }
  });
}

OPWELD_KERNEL(WriteCache, CPU, CONTIGUOUS, write_cache, opweld::float16, opweld::bfloat16, float);
