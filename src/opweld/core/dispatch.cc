// Picks a kernel by backend, layout and dtypes.
#include "internal.h"

namespace opweld::core {
namespace {

bool matches(const opweld_dtype* offered, const opweld_dtype* wanted, int32_t count) {
  for (int32_t i = 0; i < count; ++i) {
    if (wanted[i].bits && detail::from_abi(offered[i]) != detail::from_abi(wanted[i])) return false;
  }
  return true;
}

[[noreturn]] OPWELD_DETAIL_COLD void miss(const opweld_function& function, int32_t backend,
                                          int32_t layout, const opweld_dtype* key) {
  const int32_t count = function.op->key_count;
  Text message = text("no kernel for ", describe_key(backend, layout, key, count));
  const char* separator = "; there are kernels for ";
  for (const opweld_kernel* kernel : function.kernels) {
    message << separator << describe_key(kernel->backend, kernel->layout, kernel->key, count);
    separator = ", ";
  }
  if (function.kernels.empty()) message << "; the op has none: register one with OPWELD_KERNEL";
  fail(OPWELD_NO_KERNEL, message);
}

}  // namespace

Text describe_key(int32_t backend, int32_t layout, const opweld_dtype* key, int32_t key_count) {
  Text out;
  switch (backend) {
    case OPWELD_DEVICE_CPU: out << "(CPU"; break;
    case OPWELD_DEVICE_CUDA: out << "(CUDA"; break;
    default: out << "(device type " << backend;
  }
  out << (layout == OPWELD_LAYOUT_STRIDED ? ", STRIDED" : ", CONTIGUOUS");
  for (int32_t i = 0; i < key_count; ++i) {
    key[i].bits ? out << ", " << detail::from_abi(key[i]) : out << ", any";
  }
  out << ')';
  return out;
}

// The layout that fits is preferred. The other serves too: a strided kernel takes dense tensors,
// and a contiguous one gets copies.
const opweld_kernel* choose_kernel(const opweld_function& function, int32_t backend,
                                   const opweld_dtype* key, bool dense) {
  const int32_t layout = dense ? OPWELD_LAYOUT_CONTIGUOUS : OPWELD_LAYOUT_STRIDED;
  const opweld_kernel* other = nullptr;
  for (const opweld_kernel* kernel : function.kernels) {
    if (kernel->backend != backend || !matches(kernel->key, key, function.op->key_count)) continue;
    if (kernel->layout == layout) return kernel;
    if (!other) other = kernel;
  }
  if (!other) miss(function, backend, layout, key);
  return other;
}

}  // namespace opweld::core
