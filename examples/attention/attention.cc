// Written to be read: one query at a time, in double, with no blocking for the cache.
//
// `head` counts through B × H, and `query` through B × H × L.
#include <algorithm>
#include <cmath>
#include <vector>

#include "attend.ops.h"

using opweld::In, opweld::Optional, opweld::Out, opweld::StridedIn;
using opweld::acc_t;
using Doubles = std::vector<double>;

template <class Tensor>
auto* row(Tensor tensor, int64_t index) {
  return tensor.data() + index * tensor.size(-1);
}

template <class T>
double dot(const T* a, const T* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double(a[i]) * b[i];
  return sum;
}

template <class T>
void add_scaled(double* sum, double factor, const T* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += factor * values[i];
}

// Writes the sums, and leaves zeros for the next ones.
template <class T>
void flush(Doubles& sums, T* to) {
  for (double& sum : sums) *to++ = T(sum), sum = 0;
}

// One query's scores against all the keys of its head.
template <class T>
void score(In<T> q, In<T> k, Optional<StridedIn<T>> bias, double scale, int64_t query,
           Doubles& scores) {
  const int64_t H = q.size(1), L = q.size(2), S = k.size(2), head = query / L;
  for (int64_t j = 0; j < S; ++j) {
    scores[j] = scale * dot(row(q, query), row(k, head * S + j), q.size(3));
    if (!bias) continue;
    scores[j] += bias->data()[head / H * bias->stride(0) + head % H * bias->stride(1) +
                              query % L * bias->stride(2) + j * bias->stride(3)];
  }
}

// A masked key has the weight 0, also when all are masked and the difference would be NaN.
inline double weight(double score, double reference) {
  return score == -INFINITY ? 0 : std::exp(score - reference);
}

template <class T>
void attention(opweld::Context& ctx, In<T> q, In<T> k, In<T> v, Optional<StridedIn<T>> bias,
               Out<T> y, Out<acc_t<T>> lse, const attend::AttentionAttrs& attrs) {
  const int64_t L = q.size(2), S = k.size(2), D = q.size(3), E = v.size(3);
  const double scale = attrs.scale.value_or(1 / std::sqrt(D));
  const int64_t grain = 16384 / (S * (D + E) + 1);
  ctx.parallel_for(lse.numel(), grain, [&](int64_t begin, int64_t end) {
    Doubles scores(S), sums(E);
    for (int64_t query = begin; query < end; ++query) {
      score(q, k, bias, scale, query, scores);
      double largest = -INFINITY, total = 0;
      for (double s : scores) largest = std::max(largest, s);
      for (double s : scores) total += weight(s, largest);
      lse[query] = largest + std::log(total);
      for (int64_t j = 0; j < S; ++j) {
        add_scaled(sums.data(), weight(scores[j], lse[query]), row(v, query / L * S + j), E);
      }
      flush(sums, row(y, query));
    }
  });
}

template <class T>
void attention_grad(opweld::Context& ctx, In<T> dy, In<acc_t<T>> dlse, In<T> q, In<T> k, In<T> v,
                    Optional<StridedIn<T>> bias, In<acc_t<T>> lse, Out<T> dq, Out<T> dk, Out<T> dv,
                    Optional<Out<T>> dbias, const attend::AttentionGradAttrs& attrs) {
  const int64_t L = q.size(2), S = k.size(2), D = q.size(3), E = v.size(3);
  const double scale = attrs.scale.value_or(1 / std::sqrt(D));
  // All of a head's queries add to its dk and dv, so a head stays on one thread.
  ctx.parallel_for(q.size(0) * q.size(1), /*grain=*/1, [&](int64_t begin, int64_t end) {
    Doubles p(S), dp(S), dq_sums(D), dk_sums(S * D), dv_sums(S * E);
    for (int64_t head = begin; head < end; ++head) {
      for (int64_t query = head * L; query < (head + 1) * L; ++query) {
        score(q, k, bias, scale, query, p);
        double mean_dp = 0;
        for (int64_t j = 0; j < S; ++j) {
          p[j] = weight(p[j], lse[query]);
          dp[j] = dot(row(dy, query), row(v, head * S + j), E);
          mean_dp += p[j] * dp[j];
        }
        for (int64_t j = 0; j < S; ++j) {
          const double dscore = p[j] * (dp[j] - mean_dp + dlse[query]);
          if (dbias) row(*dbias, query)[j] = T(dscore);
          add_scaled(dq_sums.data(), scale * dscore, row(k, head * S + j), D);
          add_scaled(dk_sums.data() + j * D, scale * dscore, row(q, query), D);
          add_scaled(dv_sums.data() + j * E, p[j], row(dy, query), E);
        }
        flush(dq_sums, row(dq, query));
      }
      flush(dk_sums, row(dk, head * S));
      flush(dv_sums, row(dv, head * S));
    }
  });
}

OPWELD_KERNEL(Attention, CPU, CONTIGUOUS, attention, opweld::bfloat16, float, double);
OPWELD_KERNEL(AttentionGrad, CPU, CONTIGUOUS, attention_grad, opweld::bfloat16, float, double);
