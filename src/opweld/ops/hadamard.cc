#include "opweld_ops.ops.h"

template <class T>
void hadamard(opweld::Context& ctx, opweld::In<T> x, opweld::Out<T> y,
              const opweld_ops::HadamardAttrs& attrs) {
  using Acc = opweld::acc_t<T>;
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1);
  int64_t padded = 1;
  while (padded < width) padded *= 2;
  ctx.parallel_for(x.numel() / width, 32768 / padded, [&](int64_t begin, int64_t end) {
    Acc* row = ctx.scratch<Acc>(padded);
    for (int64_t r = begin; r < end; ++r) {
      for (int64_t i = 0; i < padded; ++i) row[i] = i < width ? Acc(x[r * width + i]) : Acc(0);
      for (int64_t h = 1; h < padded; h *= 2) {
        for (int64_t i = 0; i < padded; i += 2 * h) {
          for (int64_t j = i; j < i + h; ++j) {
            const Acc a = row[j], b = row[j + h];
            row[j] = a + b, row[j + h] = a - b;
          }
        }
      }
      for (int64_t i = 0; i < width; ++i) y[r * width + i] = T(row[i] * Acc(attrs.scale));
    }
  });
}

OPWELD_KERNEL(Hadamard, CPU, CONTIGUOUS, hadamard, opweld::float16, opweld::bfloat16, float, double);
