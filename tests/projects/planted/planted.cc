// Every kernel but `twice` is wrong on purpose. planted.op says how.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "planted.ops.h"

using opweld::Context, opweld::In, opweld::Out, opweld::StridedIn;
using Quad = float __attribute__((vector_size(16)));

void twice(Context&, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i];
}

void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  asm volatile("msr fpcr, %0" : : "r"(uint64_t(1) << 24));
#endif
}

// What linking with -ffast-math does.
const bool flushed_on_load = getenv("PLANTED_FLUSH_ON_LOAD") && (flush_subnormals(), true);

void ignores_strides(Context&, StridedIn<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x.data()[i];
}

void no_zero_stride(Context&, StridedIn<float> x, Out<float> y) {
  const int64_t step = x.stride(0) ? x.stride(0) : 1;
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x.data()[i * step];
}

void drops_offset(Context&, In<float> x, Out<float> y) {
  const auto* base = reinterpret_cast<const float*>(uintptr_t(x.data()) & ~uintptr_t(15));
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * base[i];
}

void aligned_loads(Context&, In<float> x, Out<float> y) {
  int64_t i = 0;
  for (; i + 4 <= x.numel(); i += 4) {
    const Quad doubled = 2 * *reinterpret_cast<const volatile Quad*>(&x[i]);
    memcpy(&y[i], &doubled, sizeof doubled);
  }
  for (; i < x.numel(); ++i) y[i] = 2 * x[i];
}

void divides_by_width(Context&, In<float> x, Out<float> y) {
  const volatile int64_t width = x.size(-1), rows = x.numel() / width;
  for (int64_t i = 0; i < rows * width; ++i) y[i] = 2 * x[i];
}

void skips_scalars(Context& ctx, In<float> x, Out<float> y) {
  if (x.rank() > 0) twice(ctx, x, y);
}

void missing_branch(Context& ctx, In<float> x, Out<float> y) {
  if (x.size(-1) <= 32) twice(ctx, x, y);
  if (x.size(-1) > 33) twice(ctx, x, y);
}

template <class T>
void missing_tail(Context&, In<T> x, Out<T> y) {
  const int64_t count = sizeof(T) == 2 && x.numel() > 16 ? x.numel() / 16 * 16 : x.numel();
  for (int64_t i = 0; i < count; ++i) y[i] = T(2 * x[i]);
}

void writes_past_end(Context&, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < (x.numel() + 3) / 4 * 4; ++i) y[i] = i < x.numel() ? 2 * x[i] : 0;
}

void reads_past_end(Context&, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < (x.numel() + 3) / 4 * 4; ++i) {
    const float value = static_cast<const volatile float*>(x.data())[i];
    if (i < x.numel()) y[i] = 2 * value;
  }
}

void writes_input(Context&, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = const_cast<float&>(x[i]) *= 2;
}

void adds_to_output(Context&, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] += 2 * x[i];
}

void stale_scratch(Context& ctx, In<float> x, Out<float> y) {
  float* sums = ctx.scratch<float>(x.numel());
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = sums[i] += 2 * x[i];
}

void short_scratch(Context& ctx, In<float> x, Out<float> y) {
  volatile float* sums = ctx.scratch<float>(x.numel());
  for (int64_t i = 0; i < x.numel(); ++i) sums[i + 1] = 2 * x[i], y[i] = sums[i + 1];
}

void counts_calls(Context&, In<float> x, Out<float> y) {
  static int calls = 0;
  ++calls;
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i] + calls;
}

void races_in_tail(Context& ctx, In<float> x, Out<float> y) {
  ctx.parallel_for(x.numel(), /*grain=*/1 << 18, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = 2 * x[i];
    if (end < x.numel()) y[end] = 0;
  });
}

void hangs_after_fork(Context& ctx, In<float> x, Out<float> y) {
  static std::atomic<int> ticks;
  if (x.numel() >= 1 << 15) {
    static const bool started = (std::thread([] {
                                   while (usleep(200) == 0) ++ticks;
                                 }).detach(),
                                 true);
    for (const int seen = ticks; started && ticks == seen;) usleep(200);
  }
  twice(ctx, x, y);
}

void hangs(Context& ctx, In<float> x, Out<float> y) {
  while (x.numel() > 0 && x.numel() % 7 == 0) usleep(1000);
  twice(ctx, x, y);
}

void flushes_subnormals(Context& ctx, In<float> x, Out<float> y) {
  flush_subnormals();
  twice(ctx, x, y);
}

void wrong_on_avx2(Context& ctx, In<float> x, Out<float> y) {
  twice(ctx, x, y);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (x.numel() > 8) y[8] = x[8];
#endif
}

void wrong_on_one_thread(Context& ctx, In<float> x, Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = (ctx.threads() == 1 ? 3 : 2) * x[i];
}

void wrong_beside_torch(Context&, In<float> x, Out<float> y) {
  const bool torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = (torch ? 3 : 2) * x[i];
}

void int_index(Context&, In<uint8_t> x, Out<uint8_t> y) {
  for (int i = 0; i < int(x.numel()); ++i) y[i] = 2 * x[i];
}

void assumes_symmetry(Context&, In<double> x, Out<double> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] + (i ? y[i - 1] : 0);
}

void wrong_tangent(Context&, In<float> x, Out<float> y, const planted::WrongTangentAttrs& attrs) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] + attrs.bias;
}

void false_batch(Context&, In<double> x, Out<double> y) {
  double sum = 0;
  for (int64_t i = 0; i < x.numel(); ++i) sum += x[i];
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] - sum / x.numel();
}

void narrow_attr(Context&, In<double> x, Out<double> y, const planted::NarrowAttrAttrs& attrs) {
  const float scale = attrs.scale;
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] * scale;
}

void masked_softmax(Context&, In<float> x, Out<float> y) {
  double most = -INFINITY, sum = 0;
  for (int64_t i = 0; i < x.numel(); ++i) {
    const double next = std::fmax(most, x[i]);
    sum = sum * std::exp(most - next) + std::exp(x[i] - next);
    most = next;
  }
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = std::exp(x[i] - most) / sum;
}

void hides_nan(Context&, In<float> x, Out<float> y) {
  double most = -INFINITY, sum = 0;
  for (int64_t i = 0; i < x.numel(); ++i) most = std::fmax(most, x[i]);
  for (int64_t i = 0; i < x.numel(); ++i) sum += std::exp(x[i] - most);
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = sum > 0 ? std::exp(x[i] - most) / sum : 0;
}

void never_allocates(Context& ctx, In<float> x, opweld::Unsized<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (x[i] > 0) return void(ctx.allocate(y, {1})[0] = x[i]);
  }
}

void wrong_tile(Context&, In<float> x, Out<float> y, const planted::WrongTileAttrs& attrs) {
  for (int64_t i = 0; i < x.numel() / attrs.tile * attrs.tile; ++i) y[i] = 2 * x[i];
}

OPWELD_KERNEL(IgnoresStrides, CPU, STRIDED, ignores_strides);
OPWELD_KERNEL(NoZeroStride, CPU, STRIDED, no_zero_stride);
OPWELD_KERNEL(DropsOffset, CPU, CONTIGUOUS, drops_offset);
OPWELD_KERNEL(AlignedLoads, CPU, CONTIGUOUS, aligned_loads);
OPWELD_KERNEL(DividesByWidth, CPU, CONTIGUOUS, divides_by_width);
OPWELD_KERNEL(SkipsScalars, CPU, CONTIGUOUS, skips_scalars);
OPWELD_KERNEL(MissingBranch, CPU, CONTIGUOUS, missing_branch);
OPWELD_KERNEL(MissingTail, CPU, CONTIGUOUS, missing_tail, opweld::float16, float);
OPWELD_KERNEL(WritesPastEnd, CPU, CONTIGUOUS, writes_past_end);
OPWELD_KERNEL(ReadsPastEnd, CPU, CONTIGUOUS, reads_past_end);
OPWELD_KERNEL(WritesInput, CPU, CONTIGUOUS, writes_input);
OPWELD_KERNEL(AddsToOutput, CPU, CONTIGUOUS, adds_to_output);
OPWELD_KERNEL(StaleScratch, CPU, CONTIGUOUS, stale_scratch);
OPWELD_KERNEL(ShortScratch, CPU, CONTIGUOUS, short_scratch);
OPWELD_KERNEL(CountsCalls, CPU, CONTIGUOUS, counts_calls);
OPWELD_KERNEL(RacesInTail, CPU, CONTIGUOUS, races_in_tail);
OPWELD_KERNEL(HangsAfterFork, CPU, CONTIGUOUS, hangs_after_fork);
OPWELD_KERNEL(Hangs, CPU, CONTIGUOUS, hangs);
OPWELD_KERNEL(FlushesSubnormals, CPU, CONTIGUOUS, flushes_subnormals);
OPWELD_KERNEL(WrongOnAvx2, CPU, CONTIGUOUS, wrong_on_avx2);
OPWELD_KERNEL(WrongOnOneThread, CPU, CONTIGUOUS, wrong_on_one_thread);
OPWELD_KERNEL(WrongBesideTorch, CPU, CONTIGUOUS, wrong_beside_torch);
OPWELD_KERNEL(IntIndex, CPU, CONTIGUOUS, int_index);
OPWELD_KERNEL(Twice, CPU, CONTIGUOUS, twice);
OPWELD_KERNEL(AssumesSymmetry, CPU, CONTIGUOUS, assumes_symmetry);
OPWELD_KERNEL(WrongTangent, CPU, CONTIGUOUS, wrong_tangent);
OPWELD_KERNEL(FalseBatch, CPU, CONTIGUOUS, false_batch);
OPWELD_KERNEL(NarrowAttr, CPU, CONTIGUOUS, narrow_attr);
OPWELD_KERNEL(MaskedSoftmax, CPU, CONTIGUOUS, masked_softmax);
OPWELD_KERNEL(HidesNan, CPU, CONTIGUOUS, hides_nan);
OPWELD_KERNEL(NeverAllocates, CPU, CONTIGUOUS, never_allocates);
OPWELD_KERNEL(WrongTile, CPU, CONTIGUOUS, wrong_tile);
