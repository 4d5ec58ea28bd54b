// examples/rescale as one would write it for JAX by hand.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error rescale(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y, double scale,
                          double bias) {
  const float* in = x.typed_data();
  float* out = y->typed_data();
  for (size_t i = 0, n = x.element_count(); i < n; ++i) out[i] = in[i] * float(scale) + float(bias);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(peer_rescale, rescale,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<double>("scale")
                                  .Attr<double>("bias"));
