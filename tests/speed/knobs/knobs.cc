// Speeds differ by sleeps that are far longer than a call, so that a busy machine finds the same.
#include <signal.h>
#include <unistd.h>

#include "knobs.ops.h"

using opweld::Context, opweld::In, opweld::InOut, opweld::Out;

// With `report`, y shows the tile that the kernel got.
void twice(Context&, In<float> x, Out<float> y, const knobs::TwiceAttrs& attrs) {
  if (attrs.tile != 4) usleep(5000);
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = attrs.report ? attrs.tile : 2 * x[i];
}

void faulty(Context& ctx, InOut<float> total, Out<float> y, const knobs::FaultyAttrs& attrs) {
  using Fault = knobs::FaultyAttrs::Fault;
  const Fault fault = attrs.fault;
  if (fault == Fault::none) usleep(20000);
  if (fault == Fault::fine) usleep(3000);
  if (fault == Fault::fails) ctx.fail("no room");
  if (fault == Fault::crashes) raise(SIGKILL);
  const int64_t n = fault == Fault::edge ? y.numel() / 8 * 8 : y.numel();
  for (int64_t i = 0; i < y.numel(); ++i) {
    if (i < n && !(fault == Fault::skips && i == 3)) {
      y[i] = fault == Fault::wrong ? 0 : fault == Fault::rounds ? 1.0000001f : 1;
    }
    total[i] += fault == Fault::inout ? 2 : 1;
  }
}

void many(Context&, In<float> x, Out<float> y, const knobs::ManyAttrs& attrs) {
  const int misses = (attrs.count != 5) + (attrs.ratio != 0.1) + !attrs.flag + !attrs.extra;
  if (misses) usleep(500 << 2 * (misses - 1));
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i];
}

void resize(Context&, In<float>, Out<float> y, const knobs::ResizeAttrs& attrs) {
  if (attrs.size == 0) usleep(5000);
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = 0;
}

OPWELD_KERNEL(Twice, CPU, CONTIGUOUS, twice);
OPWELD_KERNEL(Faulty, CPU, CONTIGUOUS, faulty);
OPWELD_KERNEL(Many, CPU, CONTIGUOUS, many);
OPWELD_KERNEL(Resize, CPU, CONTIGUOUS, resize);
