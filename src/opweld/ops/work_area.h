// Working memory that a thread keeps from one call to the next.
//
// Context::scratch frees its memory after each call. When that is about as large as the output,
// malloc hands both back to the system, and the next call's page faults take several times as long
// as a fast kernel does.
#ifndef OPWELD_OPS_WORK_AREA_H_
#define OPWELD_OPS_WORK_AREA_H_

#include <new>
#include <utility>

#include "simd.h"

namespace simd {

// It takes the thread's memory while it lives, so a second one on the same thread is safe.
class WorkArea {
 public:
  explicit WorkArea(size_t bytes) {
    if (kept().bytes >= bytes) {
      block_.swap(kept());
    } else {
      block_.data = operator new(bytes, kAlignment);
      block_.bytes = bytes;
    }
  }
  ~WorkArea() {
    if (kept().bytes < block_.bytes && block_.bytes <= kMostKept) block_.swap(kept());
  }

  // Not initialised, and aligned to a cache line.
  template <class T>
  T* as() const {
    return static_cast<T*>(block_.data);
  }

 private:
  static constexpr size_t kMostKept = 32 << 20;
  static constexpr std::align_val_t kAlignment{kCacheLine};

  struct Block {
    Block() = default;
    Block(const Block&) = delete;
    ~Block() { operator delete(data, kAlignment); }
    void swap(Block& other) { std::swap(data, other.data), std::swap(bytes, other.bytes); }

    void* data = nullptr;
    size_t bytes = 0;
  };

  static Block& kept() {
    static thread_local Block block;
    return block;
  }

  Block block_;
};

}  // namespace simd

#endif  // OPWELD_OPS_WORK_AREA_H_
