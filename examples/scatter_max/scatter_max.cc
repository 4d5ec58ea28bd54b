#include <algorithm>
#include <cmath>

#include "scatter.ops.h"

using opweld::In, opweld::Out;

// Calls body(row, column) for each element, with a column's rows in order and on one thread. Many
// rows may write to one place, but columns never meet, so the kernels need no atomics.
template <class Tensor, class Body>
void by_columns(opweld::Context& ctx, Tensor matrix, Body body) {
  const int64_t rows = matrix.size(0), grain = std::max<int64_t>(16, 32768 / (rows + 1));
  ctx.parallel_for(matrix.size(1), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = begin; column < end; ++column) body(row, column);
    }
  });
}

template <class T>
void scatter_max(opweld::Context& ctx, In<T> x, In<int64_t> index, Out<T> y, Out<int64_t> argmax,
                 const scatter::ScatterMaxAttrs&) {
  const int64_t width = x.size(1);
  std::fill_n(argmax.data(), argmax.numel(), -1);
  by_columns(ctx, x, [&](int64_t row, int64_t column) {
    const T value = x[row * width + column];
    const int64_t at = index[row] * width + column;
    if (argmax[at] == -1 || value > y[at] || (std::isnan(value) && !std::isnan(y[at]))) {
      y[at] = value;
      argmax[at] = row;
    }
  });
}

template <class T>
void pick(opweld::Context& ctx, In<T> x, In<int64_t> argmax, Out<T> y) {
  const int64_t width = x.size(1);
  by_columns(ctx, y, [&](int64_t group, int64_t column) {
    const int64_t at = group * width + column;
    y[at] = argmax[at] == -1 ? 0 : x[argmax[at] * width + column];
  });
}

template <class T>
void spread(opweld::Context& ctx, In<T> y, In<int64_t> argmax, Out<T> x,
            const scatter::SpreadAttrs&) {
  const int64_t width = x.size(1);
  by_columns(ctx, y, [&](int64_t group, int64_t column) {
    const int64_t at = group * width + column;
    if (argmax[at] != -1) x[argmax[at] * width + column] += y[at];
  });
}

OPWELD_KERNEL(ScatterMax, CPU, CONTIGUOUS, scatter_max, float, double);
OPWELD_KERNEL(Pick, CPU, CONTIGUOUS, pick, float, double);
OPWELD_KERNEL(Spread, CPU, CONTIGUOUS, spread, float, double);
