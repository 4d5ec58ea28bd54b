#include "positional.ops.h"

using opweld::In, positional::RotaryAttrs;

template <class T, class I>
void rotary(opweld::Context& ctx, In<T> x, In<I> positions, In<T> cos, In<T> sin, opweld::Out<T> y,
            const RotaryAttrs& attrs) {
  if (x.numel() == 0) return;
  const int64_t heads = x.size(-2), width = x.size(-1), pairs = width / 2;
  const bool adjacent = attrs.pairs == RotaryAttrs::Pairs::adjacent;
  const int64_t step = adjacent ? 2 : 1, partner = adjacent ? 1 : pairs;
  const opweld::acc_t<T> direction = attrs.inverse ? -1 : 1;

  ctx.parallel_for(x.numel() / width, /*grain=*/16384 / width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t angles = positions[row / heads] * pairs;  // the spec has checked its range
      for (int64_t i = 0; i < pairs; ++i) {
        const opweld::acc_t<T> c = cos[angles + i], s = direction * sin[angles + i];
        const int64_t a = row * width + i * step, b = a + partner;
        y[a] = T(x[a] * c - x[b] * s);
        y[b] = T(x[a] * s + x[b] * c);
      }
    }
  });
}

using opweld::bfloat16, opweld::Types;
OPWELD_KERNEL(Rotary, CPU, CONTIGUOUS, rotary, Types<bfloat16, int32_t>, Types<bfloat16, int64_t>,
              Types<float, int32_t>, Types<float, int64_t>, Types<double, int32_t>,
              Types<double, int64_t>);
