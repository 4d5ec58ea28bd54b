#include <cmath>

#include "zoo.ops.h"

using namespace opweld;

namespace {

template <class T>
void multiply(Context& ctx, In<T> a, In<T> b, Out<T> y) {
  ctx.parallel_for(y.numel(), 1024, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = T(a[i] * b[i]);
  });
}

template <class T>
void exponential(Context&, In<T> x, Out<T> y) {
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = T(std::exp(acc_t<T>(x[i])));
}

template <class T>
void linear(Context&, In<T> x, In<T> weight, Optional<In<T>> bias, Out<T> y) {
  const int64_t K = x.size(1), N = y.size(1);
  for (int64_t i = 0; i < y.numel(); ++i) {
    acc_t<T> sum = bias ? acc_t<T>((*bias)[i % N]) : 0;
    for (int64_t k = 0; k < K; ++k) sum += x[i / N * K + k] * weight[k * N + i % N];
    y[i] = T(sum);
  }
}

void scale(Context&, In<double> x, In<double> weight, Out<double> y) {
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = x[i] * weight[i % weight.numel()];
}

void scale_grad(Context& ctx, In<double> dy, In<double> x, In<double> weight, Out<double> dx,
                Optional<Out<double>> dweight, const zoo::ScaleGradAttrs&) {
  scale(ctx, dy, weight, dx);
  for (int64_t i = 0; dweight && i < x.numel(); ++i) (*dweight)[i % weight.numel()] += dy[i] * x[i];
}

void cum_sum(Context&, In<double> x, Out<double> y, const zoo::CumSumAttrs& attrs) {
  const int64_t n = x.size(attrs.axis), step = x.stride(attrs.axis);
  for (int64_t k = 0; k < x.numel(); ++k) {
    const int64_t i = attrs.reverse ? x.numel() - 1 - k : k;
    const bool first = i / step % n == (attrs.reverse ? n - 1 : 0);
    y[i] = x[i] + (first ? 0 : y[attrs.reverse ? i + step : i - step]);
  }
}

void join(Context&, List<In<double>> xs, Out<double> y) {
  int64_t at = 0;
  for (In<double> x : xs) {
    for (int64_t i = 0; i < x.numel(); ++i) y[at++] = x[i];
  }
}

void split(Context&, In<double> x, List<Out<double>> parts, const zoo::SplitAttrs&) {
  int64_t at = 0;
  for (Out<double> part : parts) {
    for (int64_t i = 0; i < part.numel(); ++i) part[i] = x[at++];
  }
}

void several(Context&, In<double> x, Out<double> twice, Out<double> square, Out<double> triple,
             Out<double> sign, Out<bool> positive) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    twice[i] = 2 * x[i], square[i] = x[i] * x[i], triple[i] = 3 * x[i];
    sign[i] = (positive[i] = x[i] > 0) ? 1 : -1;
  }
}

void total(Context&, In<double> x, Out<double> y) {
  y[0] = 0;
  for (int64_t i = 0; i < x.numel(); ++i) y[0] += x[i];
}

void flip(Context&, In<double> x, In<int64_t> seed, Out<double> y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    uint64_t bits = (uint64_t(seed[0]) * 0xd1342543de82ef95u + i) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 31) * 0xd1342543de82ef95u;
    y[i] = bits >> 63 ? x[i] : -x[i];
  }
}

}  // namespace

OPWELD_KERNEL(Multiply, CPU, CONTIGUOUS, multiply, bfloat16, float, double);
OPWELD_KERNEL(Exp, CPU, CONTIGUOUS, exponential, bfloat16, float, double);
OPWELD_KERNEL(NoRules, CPU, CONTIGUOUS, exponential);
OPWELD_KERNEL(WrongRule, CPU, CONTIGUOUS, exponential);
OPWELD_KERNEL(Linear, CPU, CONTIGUOUS, linear, bfloat16, float, double);
OPWELD_KERNEL(Scale, CPU, CONTIGUOUS, scale);
OPWELD_KERNEL(ScaleGrad, CPU, CONTIGUOUS, scale_grad);
OPWELD_KERNEL(CumSum, CPU, CONTIGUOUS, cum_sum);
OPWELD_KERNEL(Join, CPU, CONTIGUOUS, join);
OPWELD_KERNEL(Split, CPU, CONTIGUOUS, split);
OPWELD_KERNEL(Several, CPU, CONTIGUOUS, several);
OPWELD_KERNEL(Total, CPU, CONTIGUOUS, total);
OPWELD_KERNEL(Flip, CPU, CONTIGUOUS, flip);
