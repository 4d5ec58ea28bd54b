// Facts about where a tensor's elements lie, and a copy that makes them dense.
#ifndef OPWELD_CORE_LAYOUT_H_
#define OPWELD_CORE_LAYOUT_H_

#include "opweld/abi.h"

namespace opweld::core {

inline size_t item_size(const opweld_tensor& t) { return t.dtype.bits / 8; }

inline int64_t numel(const opweld_tensor& t) {
  int64_t count = 1;
  for (int d = 0; d < t.ndim; ++d) count *= t.shape[d];
  return count;
}

inline void set_dense_strides(opweld_tensor& t) {
  int64_t stride = 1;
  for (int d = t.ndim - 1; d >= 0; --d) {
    t.strides[d] = stride;
    stride *= t.shape[d] > 0 ? t.shape[d] : 1;
  }
}

inline bool is_dense(const opweld_tensor& t) {
  int64_t stride = 1;
  bool dense = true;
  for (int d = t.ndim - 1; d >= 0; --d) {
    dense &= t.shape[d] == 1 || t.strides[d] == stride;
    stride *= t.shape[d];
  }
  return dense || stride == 0;
}

// Whether C++ may read the data as its element type.
inline bool is_aligned(const opweld_tensor& t) {
  const size_t alignment = item_size(t) >> (t.dtype.code == OPWELD_CODE_COMPLEX);
  return (uintptr_t(t.data) & (alignment - 1)) == 0 || numel(t) == 0;
}

// False only if no two elements of `t` share an address.
bool may_overlap_itself(const opweld_tensor& t);

// False only if `a` and `b` share no byte.
bool may_overlap(const opweld_tensor& a, const opweld_tensor& b);

// Copies the elements at row-major positions [begin, end) to the same positions of `dense`.
void gather(const opweld_tensor& from, void* dense, int64_t begin, int64_t end);

}  // namespace opweld::core

#endif  // OPWELD_CORE_LAYOUT_H_
