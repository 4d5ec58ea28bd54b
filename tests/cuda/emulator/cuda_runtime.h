// As much of CUDA C++ as opweld's kernels use, for an ordinary C++ compiler.
#pragma once

#include <math.h>
#include <stdint.h>

#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__  // only `extern __shared__ uint4 dynamic_shared[]` is supported
#define __syncthreads() emulator::barrier(__LINE__)
#define __shfl_xor_sync(lanes, value, mask) emulator::shuffle_xor(lanes, value, mask, __LINE__)

// Vectors, so that each is one access, whose alignment can be checked.
typedef unsigned uint4 __attribute__((vector_size(16), may_alias));
typedef unsigned uint2 __attribute__((vector_size(8), may_alias));

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct CUstream_st*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes = 0;
  cudaStream_t stream = nullptr;
};
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };

namespace emulator {

void barrier(int line);
uint64_t exchange(unsigned lanes, uint64_t value, int mask, int line);
// Starts every kernel. What the thread reads from here on is watched.
void enter_kernel(unsigned most_threads);
int allow_shared(const void* kernel, int bytes);
int launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread);

template <class T>
T shuffle_xor(unsigned lanes, T value, int mask, int line) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(lanes, bits, mask, line);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

extern "C" {
int cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
int cudaStreamSynchronize(cudaStream_t);
}

template <class Kernel>
int cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
int cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                       Arguments... arguments) {
  const std::tuple<Parameters...> values(arguments...);
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          [=] { std::apply(kernel, values); });
}

// What the stand-in for nvcc makes of kernel<<<config>>>(arguments).
template <class Kernel>
auto chevrons(Kernel* kernel, dim3 grid, dim3 block, size_t shared = 0, cudaStream_t stream = 0) {
  return [=](auto... arguments) {
    const cudaLaunchConfig_t config{grid, block, shared, stream};
    cudaLaunchKernelEx(&config, kernel, arguments...);
  };
}

template <class T>
void __stwb(T* to, T value) {
  *static_cast<volatile T*>(to) = value;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
