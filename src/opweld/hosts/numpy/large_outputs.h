// Memory for large outputs, reused from call to call.
//
// malloc hands blocks of 32 MiB and more back to the system, so each such output would start with
// page faults, which cost more than a kernel that streams through it. The last few are kept
// instead, marked so that the system can take their pages when it needs them.
//
// NumPy calls these with the GIL held.
#ifndef OPWELD_HOSTS_NUMPY_LARGE_OUTPUTS_H_
#define OPWELD_HOSTS_NUMPY_LARGE_OUTPUTS_H_

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

namespace opweld::numpy::large_outputs {

inline constexpr size_t kSmallest = size_t(32) << 20;
inline constexpr size_t kLargestKept = size_t(512) << 20;
inline constexpr size_t kHugePage = size_t(2) << 20;
inline constexpr size_t kHeader = 64;  // holds the block's size, and keeps the data aligned

struct Block {
  void* start;
  size_t size;
};
inline Block kept[2];  // the newer first

inline Block block_of(void* data) {
  void* start = static_cast<char*>(data) - kHeader;
  return {start, *static_cast<size_t*>(start)};
}

inline void unmap(Block& block) {
  if (block.start) munmap(block.start, block.size);
  block = {};
}

inline void* allocate(void*, size_t bytes) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  const size_t size = (bytes + kHeader + kHugePage - 1) & ~(kHugePage - 1);
  Block* fit = std::find_if(kept, kept + 2, [&](const Block& block) {
    return block.size >= size && block.size - size <= size / 4;
  });
  Block block = fit != kept + 2 ? std::exchange(*fit, {}) : Block{};
  for (int attempt = 0; !block.start; ++attempt) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) {
      madvise(start, size, MADV_HUGEPAGE);
      block = {start, size};
    } else if (attempt == 0) {
      std::for_each(kept, kept + 2, unmap);
    } else {
      return nullptr;
    }
  }
  *static_cast<size_t*>(block.start) = block.size;
  return static_cast<char*>(block.start) + kHeader;
}

inline void release(void*, void* data, size_t) {
  if (!data) return;
  Block block = block_of(data);
  const bool is_kept = block.size >= kSmallest && block.size <= kLargestKept + kHugePage &&
                       madvise(block.start, block.size, MADV_FREE) == 0;
  if (!is_kept) return unmap(block);
  if (kept[0].start) {
    unmap(kept[1]);
    kept[1] = kept[0];
  }
  kept[0] = block;
}

inline void* allocate_zeros(void*, size_t count, size_t size) {
  size_t bytes;
  void* data = __builtin_mul_overflow(count, size, &bytes) ? nullptr : allocate(nullptr, bytes);
  return data ? std::memset(data, 0, bytes) : nullptr;
}

// For ndarray.resize.
inline void* resize(void*, void* data, size_t bytes) {
  void* moved = allocate(nullptr, bytes);
  if (!moved || !data) return moved;
  std::memcpy(moved, data, std::min(bytes, block_of(data).size - kHeader));
  release(nullptr, data, 0);
  return moved;
}

}  // namespace opweld::numpy::large_outputs

#endif  // OPWELD_HOSTS_NUMPY_LARGE_OUTPUTS_H_
