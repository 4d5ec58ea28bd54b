#include "layout.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace opweld::core {
namespace {

// The bytes from a tensor's lowest address to its highest, over the dims whose stride in bytes is
// below `period`.
struct Extent {
  intptr_t begin, end;

  explicit Extent(const opweld_tensor& t, int64_t period = INT64_MAX)
      : begin(intptr_t(t.data)), end(begin + item_size(t)) {
    for (int d = 0; d < t.ndim; ++d) {
      const int64_t stride = t.strides[d] * int64_t(item_size(t));
      if (std::abs(stride) < period) (stride < 0 ? begin : end) += stride * (t.shape[d] - 1);
    }
  }
};

bool repeats_every(const opweld_tensor& t, int64_t period) {
  for (int d = 0; d < t.ndim; ++d) {
    const int64_t stride = std::abs(t.strides[d]) * int64_t(item_size(t));
    if (t.shape[d] > 1 && stride >= period && stride % period != 0) return false;
  }
  return true;
}

// Slices such as x[:, :4] and x[:, 4:] take turns: each keeps to its own part of every period.
bool interleaved(const opweld_tensor& a, const opweld_tensor& b, int64_t period) {
  if (period == 0 || !repeats_every(a, period) || !repeats_every(b, period)) return false;
  const Extent p(a, period), q(b, period);
  const int64_t offset = ((q.begin - p.begin) % period + period) % period;
  return offset >= p.end - p.begin && offset + (q.end - q.begin) <= period;
}

template <size_t Size>
void copy_run(char* to, const char* from, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * Size, from + i * step, Size);
}

}  // namespace

bool may_overlap_itself(const opweld_tensor& t) {
  if (numel(t) == 0) return false;
  std::pair<int64_t, int64_t> dims[OPWELD_MAX_RANK];
  for (int d = 0; d < t.ndim; ++d) dims[d] = {std::abs(t.strides[d]), t.shape[d]};
  std::sort(dims, dims + t.ndim);
  int64_t reach = 0;
  for (int d = 0; d < t.ndim; ++d) {
    const auto [stride, size] = dims[d];
    if (size > 1 && stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool may_overlap(const opweld_tensor& a, const opweld_tensor& b) {
  if (numel(a) == 0 || numel(b) == 0) return false;
  const Extent p(a), q(b);
  if (p.end <= q.begin || q.end <= p.begin) return false;
  for (int d = 0; d < a.ndim; ++d) {
    if (interleaved(a, b, std::abs(a.strides[d]) * int64_t(item_size(a)))) return false;
  }
  return true;
}

void gather(const opweld_tensor& from, void* dense, int64_t begin, int64_t end) {
  const int64_t size = item_size(from);
  // Dims that follow on in memory are merged, so that runs are as long as they can be.
  int64_t shape[OPWELD_MAX_RANK + 1] = {1}, steps[OPWELD_MAX_RANK + 1] = {size};
  int last = 0;
  for (int d = 0; d < from.ndim; ++d) {
    if (from.shape[d] == 1) continue;
    const int64_t step = from.strides[d] * size;
    if (shape[last] != 1 && steps[last] != step * from.shape[d]) shape[++last] = 1;
    shape[last] *= from.shape[d];
    steps[last] = step;
  }

  int64_t index[OPWELD_MAX_RANK + 1];
  const char* source = static_cast<const char*>(from.data);
  for (int64_t d = last, rest = begin; d >= 0; rest /= shape[d--]) {
    index[d] = rest % shape[d];
    source += index[d] * steps[d];
  }
  const auto strided = size == 1   ? copy_run<1>
                       : size == 2 ? copy_run<2>
                       : size == 4 ? copy_run<4>
                       : size == 8 ? copy_run<8>
                                   : copy_run<16>;
  for (int64_t at = begin; at < end;) {
    const int64_t count = std::min(shape[last] - index[last], end - at);
    char* to = static_cast<char*>(dense) + at * size;
    steps[last] == size ? void(std::memcpy(to, source, count * size))
                        : strided(to, source, count, steps[last]);
    at += count;
    source -= index[last] * steps[last];
    index[last] = 0;
    for (int d = last - 1; d >= 0; --d) {
      source += steps[d];
      if (++index[d] < shape[d]) break;
      source -= shape[d] * steps[d];
      index[d] = 0;
    }
  }
}

}  // namespace opweld::core
