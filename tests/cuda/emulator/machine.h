// What the emulated driver and the emulated threads share.
#pragma once

#include <map>
#include <string>

#include "cuda_runtime.h"

namespace emulator {

constexpr size_t kMostShared = 227 << 10;

struct Allocation {
  char* data;
  size_t bytes;
  int device;
  uint32_t* writers;  // for each byte, the serial number of the last thread that wrote it
};

// The live allocation that holds this address, or null.
Allocation* allocation_at(const void* address);

// Keeps the first one.
void report(const std::string& fault);

struct Options {
  int shared_limit = 163 << 10;
  int last_blocks = 0;  // if not 0, only so many blocks of each launch run
  int profile = 0;
  int dropped_barrier = 0;  // the line of a __syncthreads that is to do nothing
};
// Over the accesses of a warp: the most turns that one took because of bank conflicts, the most
// 32-byte sectors that one touched per 32 bytes that it moved, and the narrowest to global memory.
struct Profile {
  double bank_turns = 0, sectors = 0, narrowest = 16;
};

void run_grid(const cudaLaunchConfig_t& config, int device, const std::function<void()>& thread);

}  // namespace emulator

extern "C" emulator::Options emulator_options;
extern "C" emulator::Profile emulator_profile;
