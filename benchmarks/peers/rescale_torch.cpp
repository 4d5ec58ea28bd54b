// examples/rescale as a hand-written torch op, with the same checks and an autograd Function.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <torch/autograd.h>
#include <torch/library.h>

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor rescale_cpu(const at::Tensor& input, double scale, double bias, c10::string_view mode) {
  const bool divide = mode == "reciprocal";
  TORCH_CHECK_VALUE(divide || mode == "linear", "unknown mode");
  TORCH_CHECK_VALUE(!divide || scale != 0, "reciprocal mode needs a non-zero scale");
  const at::Tensor x = input.contiguous();
  at::Tensor y = at::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "rescale", [&] {
    const scalar_t* from = x.const_data_ptr<scalar_t>();
    scalar_t* to = y.mutable_data_ptr<scalar_t>();
    const scalar_t s = scale, b = bias;
    at::parallel_for(0, x.numel(), 32768, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) to[i] = (divide ? from[i] / s : from[i] * s) + b;
    });
  });
  return y;
}

at::Tensor rescale(const at::Tensor& x, double scale, double bias, c10::string_view mode) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("peer::rescale", "")
                             .typed<decltype(rescale)>();
  return op.call(x, scale, bias, mode);
}

struct Rescale : torch::autograd::Function<Rescale> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, double scale, double bias,
                            c10::string_view mode) {
    ctx->saved_data["scale"] = scale;
    ctx->saved_data["divide"] = mode == "reciprocal";
    const at::AutoDispatchBelowADInplaceOrView guard;
    return rescale(x, scale, bias, mode);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const char* mode = ctx->saved_data["divide"].toBool() ? "reciprocal" : "linear";
    return {rescale(grads[0], ctx->saved_data["scale"].toDouble(), 0.0, mode), {}, {}, {}};
  }
};

at::Tensor rescale_autograd(const at::Tensor& x, double scale, double bias, c10::string_view mode) {
  return Rescale::apply(x, scale, bias, mode);
}

}  // namespace

TORCH_LIBRARY(peer, m) {
  m.def("rescale(Tensor x, float scale=1.0, float bias=0.0, str mode=\"linear\") -> Tensor");
  m.impl("rescale", c10::DispatchKey::CPU, rescale_cpu);
  m.impl("rescale", c10::DispatchKey::Autograd, rescale_autograd);
}
