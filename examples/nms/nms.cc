#include <algorithm>
#include <cmath>
#include <numeric>

#include "detection.ops.h"

template <class T>
T area(T x1, T y1, T x2, T y2) {
  return std::max<T>(x2 - x1, 0) * std::max<T>(y2 - y1, 0);
}

template <class T>
T intersection_over_union(const T* a, const T* b) {
  const T both = area(std::max(a[0], b[0]), std::max(a[1], b[1]),  //
                      std::min(a[2], b[2]), std::min(a[3], b[3]));
  if (both == 0) return 0;
  return both / (area(a[0], a[1], a[2], a[3]) + area(b[0], b[1], b[2], b[3]) - both);
}

template <class T>
void nms(opweld::Context& ctx, opweld::In<T> boxes, opweld::In<T> scores,
         opweld::Unsized<int64_t> keep, const detection::NmsAttrs& attrs) {
  const int64_t count = scores.numel(), limit = attrs.limit.value_or(count);
  // A spec cannot look at float values, and sorting needs a total order.
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(scores[i])) ctx.fail("scores[", i, "] is NaN");
  }
  int64_t* order = ctx.scratch<int64_t>(count);
  std::iota(order, order + count, int64_t(0));
  std::stable_sort(order, order + count,
                   [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });

  int64_t kept = 0;  // the kept boxes gather at the front of `order`
  for (int64_t i = 0; i < count && kept < limit; ++i) {
    const auto suppresses = [&](int64_t better) {
      return intersection_over_union(&boxes[4 * better], &boxes[4 * order[i]]) > attrs.threshold;
    };
    if (std::none_of(order, order + kept, suppresses)) order[kept++] = order[i];
  }
  std::copy_n(order, kept, ctx.allocate(keep, {kept}).data());
}

OPWELD_KERNEL(Nms, CPU, CONTIGUOUS, nms, float, double);
