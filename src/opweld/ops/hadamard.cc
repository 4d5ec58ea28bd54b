// Shares the rows of a Hadamard transform among the threads.
#include "matrices.h"
#include "narrow_rows.h"
#include "opweld_ops.ops.h"
#include "wide_rows.h"
#include "work_area.h"

namespace {

using opweld::acc_t;
using sylvester::kShareable;
using sylvester::WideRows;

// Fewer elements than this take less time than handing them to another thread.
constexpr int64_t kGrain = 16384;
// From this width on the threads share every row, because a work area for each would not stay in
// the cache.
constexpr int64_t kAlwaysShared = 1 << 21;

template <class T>
void transform_shareable_rows(opweld::Context& ctx, const T* x, T* y, int64_t rows, int64_t width,
                              int64_t padded, acc_t<T> scale) {
  const WideRows<T> plan(width, padded, scale);
  // Each thread takes as many whole rows as the others. They share the rest, or some would idle.
  const int64_t threads = ctx.threads(), each = padded < kAlwaysShared ? rows / threads : 0;
  const int64_t workers = each > 0 ? threads : 0;
  const simd::WorkArea area((workers > 0 ? workers : 1) * plan.work_size() * sizeof(acc_t<T>));
  acc_t<T>* work = area.as<acc_t<T>>();
  ctx.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    const int64_t at = begin * each * width;
    plan.transform(x + at, y + at, (end - begin) * each, work + begin * plan.work_size());
  });
  for (int64_t row = workers * each; row < rows; ++row) {
    plan.transform_together(ctx, x + row * width, y + row * width, work);
  }
}

template <class T>
void transform_with_matrix(opweld::Context& ctx, const T* x, T* y, int64_t rows, int64_t width,
                           int order, bool transpose, acc_t<T> scale) {
  using A = acc_t<T>;
  const int64_t part = matrices::sylvester_order(width, order);
  uint64_t negative[40];
  for (int i = 0; i < order; ++i) negative[i] = matrices::negative_entries(order, transpose, i);
  A* work = ctx.scratch<A>(order * part);
  for (; rows > 0; --rows, x += width, y += width) {
    for (int64_t i = 0; i < order * part; ++i) work[i] = i < width ? A(x[i]) : 0;
    for (int64_t h = 1; h < part; h *= 2) {
      for (int64_t i = 0; i < order * part; ++i) {
        if (const A a = work[i]; !(i & h)) work[i] = a + work[i + h], work[i + h] = a - work[i + h];
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      A sum = 0;
      for (int j = 0; j < order; ++j) {
        sum += (negative[i / part] >> j & 1 ? -1 : 1) * work[j * part + i % part];
      }
      y[i] = T(sum * scale);
    }
  }
}

template <class T>
void hadamard(opweld::Context& ctx, opweld::In<T> x, opweld::Out<T> y,
              const opweld_ops::HadamardAttrs& attrs) {
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1), rows = x.numel() / width;
  const auto scale = acc_t<T>(attrs.scale);
  if (attrs.order != 1) {
    return transform_with_matrix(ctx, x.data(), y.data(), rows, width, attrs.order, attrs.transpose,
                                 scale);
  }
  int64_t padded = 1;
  while (padded < width) padded *= 2;

  if (padded >= kShareable) {
    return transform_shareable_rows(ctx, x.data(), y.data(), rows, width, padded, scale);
  }
  ctx.parallel_for(rows, kGrain / padded, [&](int64_t begin, int64_t end) {
    const T* from = x.data() + begin * width;
    T* to = y.data() + begin * width;
    if (padded <= sylvester::kBlock<T>) {
      sylvester::transform_narrow_rows(from, to, end - begin, width, padded, scale);
    } else {
      const WideRows<T> plan(width, padded, scale);
      const simd::WorkArea area(plan.work_size() * sizeof(acc_t<T>));
      plan.transform(from, to, end - begin, area.as<acc_t<T>>());
    }
  });
}

}  // namespace

OPWELD_KERNEL(Hadamard, CPU, CONTIGUOUS, hadamard, opweld::float16, opweld::bfloat16, float,
              double);
