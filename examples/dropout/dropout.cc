#include "noise.ops.h"

// SplitMix64's mixing function: each bit of the input flips about half of the output's.
inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Number `index` of a stream that is uniform in [0, 1). It has no state to pass along, so the way
// in which the threads divide the work changes nothing.
inline double uniform(uint64_t stream, uint64_t index) {
  return double(mix(stream + (index + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

template <class T>
void dropout(opweld::Context& ctx, opweld::In<T> x, opweld::In<int64_t> seed, opweld::Out<T> y,
             const noise::DropoutAttrs& attrs) {
  const uint64_t stream = mix(seed[0]);
  const opweld::acc_t<T> scale = attrs.p < 1 ? 1 / (1 - attrs.p) : 0;
  ctx.parallel_for(x.numel(), /*grain=*/8192, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = T(uniform(stream, i) < attrs.p ? 0 : x[i] * scale);
  });
}

OPWELD_KERNEL(Dropout, CPU, CONTIGUOUS, dropout, opweld::bfloat16, float, double);
