// Memory that lasts for one call. A small call never reaches the heap.
#ifndef OPWELD_CORE_ARENA_H_
#define OPWELD_CORE_ARENA_H_

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>

namespace opweld::core {

class Arena {
 public:
  Arena() {}
  Arena(const Arena&) = delete;
  ~Arena() {
    for (void* block = blocks_.load(std::memory_order_relaxed); block;) {
      void* next = *static_cast<void**>(block);
      std::free(block);
      block = next;
    }
  }

  // Not initialised. For the calling thread only.
  template <class T>
  T* make(size_t count) {
    if (count <= (sizeof small_ - used_) / sizeof(T)) {
      T* result = reinterpret_cast<T*>(small_ + used_);
      used_ += (count * sizeof(T) + 7) & ~size_t(7);
      return result;
    }
    void* memory = count <= SIZE_MAX / sizeof(T) ? aligned(count * sizeof(T)) : nullptr;
    if (!memory) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }

  // Aligned to a cache line, or null. For any thread.
  void* aligned(size_t bytes) {
    void* block = bytes <= PTRDIFF_MAX - 2 * kLine ? std::malloc(bytes + 2 * kLine) : nullptr;
    if (!block) return nullptr;
    *static_cast<void**>(block) = blocks_.exchange(block, std::memory_order_relaxed);
    return reinterpret_cast<void*>((uintptr_t(block) + sizeof(void*) + kLine - 1) & ~(kLine - 1));
  }

 private:
  static constexpr size_t kLine = 64;
  alignas(8) char small_[2048];
  size_t used_ = 0;
  std::atomic<void*> blocks_{nullptr};
};

}  // namespace opweld::core

#endif  // OPWELD_CORE_ARENA_H_
