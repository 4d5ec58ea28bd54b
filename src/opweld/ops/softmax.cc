// Softmax and its Jacobian along any axis.
#include <cmath>

#include "opweld_ops.ops.h"

namespace {

using opweld::acc_t, opweld::Context, opweld::In, opweld::Out;

// Calls body(offset, n, stride) for each line along the axis.
template <class T, class Body>
void for_each_line(Context& ctx, In<T> x, int64_t axis, Body body) {
  if (x.numel() == 0) return;
  int64_t n = x.rank() ? x.size(axis) : 1, inner = 1;
  for (int d = x.rank() - 1; d > (axis < 0 ? axis + x.rank() : axis); --d) inner *= x.size(d);
  ctx.parallel_for(x.numel() / n, 4096 / n, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i / inner * n * inner + i % inner, n, inner);
  });
}

template <class T>
void softmax(Context& ctx, In<T> x, Out<T> y, const opweld_ops::SoftmaxAttrs& attrs) {
  using A = acc_t<T>;
  for_each_line(ctx, x, attrs.axis, [&](int64_t at, int64_t n, int64_t stride) {
    const int64_t end = at + n * stride;
    A most = -INFINITY;
    double sum = 0;
    for (int64_t i = at; i < end; i += stride) most = x[i] > most ? A(x[i]) : most;
    for (int64_t i = at; i < end; i += stride) sum += std::exp(x[i] - most);
    for (int64_t i = at; i < end; i += stride) y[i] = T(A(std::exp(x[i] - most) / sum));
  });
}

template <class T>
void jacobian(Context& ctx, In<T> u, In<T> y, Out<T> z,
              const opweld_ops::SoftmaxJacobianAttrs& attrs) {
  for_each_line(ctx, y, attrs.axis, [&](int64_t at, int64_t n, int64_t stride) {
    const int64_t end = at + n * stride;
    double sum = 0;
    for (int64_t i = at; i < end; i += stride) sum += double(u[i]) * y[i];
    for (int64_t i = at; i < end; i += stride) z[i] = T(acc_t<T>(y[i] * (u[i] - sum)));
  });
}

}  // namespace

#define DTYPES opweld::float16, opweld::bfloat16, float, double

OPWELD_KERNEL(Softmax, CPU, CONTIGUOUS, softmax, DTYPES);
OPWELD_KERNEL(SoftmaxJacobian, CPU, CONTIGUOUS, jacobian, DTYPES);
