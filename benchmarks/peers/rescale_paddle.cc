// examples/rescale as one would write it for Paddle by hand.
#include "paddle/extension.h"

std::vector<paddle::Tensor> rescale(const paddle::Tensor& x, float scale, float bias) {
  PD_CHECK(x.is_cpu() && x.dtype() == paddle::DataType::FLOAT32, "x must be float32, on the CPU");
  paddle::Tensor y = paddle::empty_like(x);
  const float* in = x.data<float>();
  float* out = y.data<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * scale + bias;
  return {y};
}

std::vector<paddle::Tensor> rescale_grad(const paddle::Tensor& dy, float scale, float) {
  return rescale(dy, scale, 0);
}

PD_BUILD_OP(peer_rescale)
    .Inputs({"X"})
    .Outputs({"Y"})
    .Attrs({"scale: float", "bias: float"})
    .SetKernelFn(PD_KERNEL(rescale));

PD_BUILD_GRAD_OP(peer_rescale)
    .Inputs({paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .Attrs({"scale: float", "bias: float"})
    .SetKernelFn(PD_KERNEL(rescale_grad));
