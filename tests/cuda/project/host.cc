#include "device.ops.h"

void copy_on_cpu(opweld::Context&, opweld::In<float> x, opweld::Out<float> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i];
}
OPWELD_KERNEL(Copy, CPU, CONTIGUOUS, copy_on_cpu, float);

#ifdef OPWELD_WITH_CUDA
void launch_scale(void* stream, const float* x, float* y, int64_t count, float by, int threads);

void staged(opweld::Context& ctx, opweld::In<float> x, opweld::Out<float> y,
            const device::StagedAttrs& attrs) {
  using How = device::StagedAttrs::How;
  if (attrs.how == How::in_parallel)
    ctx.parallel_for(1, 1, [&](int64_t, int64_t) { ctx.scratch<float>(1); });
  float* stage = ctx.scratch<float>(attrs.bytes / 4) + (attrs.how == How::overrun);
  launch_scale(ctx.stream(), x.data(), stage, x.numel(), attrs.factor,
               attrs.how == How::bad_launch ? 2048 : 64);
  if (attrs.how == How::then_fail) ctx.fail("it gives up");
  launch_scale(ctx.stream(), stage, y.data(), x.numel(), 1, 64);
}
OPWELD_KERNEL(Staged, CUDA, CONTIGUOUS, staged);
#endif
