#include <algorithm>

#include "joining.ops.h"

using opweld::In, opweld::List, opweld::Out;

// Cut before the axis, every tensor is a matrix with the same number of rows, and a row of the
// whole is the parts' rows end to end. Calls copy(in the whole, in the part, count) for each.
template <class Whole, class Part, class Copy>
void for_each_run(opweld::Context& ctx, Whole whole, List<Part> parts, int64_t axis, Copy copy) {
  if (whole.numel() == 0) return;
  int64_t rows = 1;
  for (int64_t d = 0; d < (axis < 0 ? axis + whole.rank() : axis); ++d) rows *= whole.size(d);
  const int64_t width = whole.numel() / rows;

  ctx.parallel_for(rows, /*grain=*/65536 / width, [&](int64_t begin, int64_t end) {
    int64_t column = 0;
    for (const Part part : parts) {
      const int64_t count = part.numel() / rows;
      for (int64_t row = begin; row < end; ++row) {
        copy(whole.data() + row * width + column, part.data() + row * count, count);
      }
      column += count;
    }
  });
}

template <class T>
void concat(opweld::Context& ctx, List<In<T>> xs, Out<T> y, const joining::ConcatAttrs& attrs) {
  for_each_run(ctx, y, xs, attrs.axis,
               [](T* whole, const T* part, int64_t count) { std::copy_n(part, count, whole); });
}

template <class T>
void split(opweld::Context& ctx, In<T> x, List<Out<T>> parts, const joining::SplitAttrs& attrs) {
  for_each_run(ctx, x, parts, attrs.axis,
               [](const T* whole, T* part, int64_t count) { std::copy_n(whole, count, part); });
}

OPWELD_KERNEL(Concat, CPU, CONTIGUOUS, concat, int64_t, opweld::bfloat16, float, double);
OPWELD_KERNEL(Split, CPU, CONTIGUOUS, split, int64_t, opweld::bfloat16, float, double);
