// Runs CUDA blocks on the CPU, one coroutine a thread, so that a machine without a GPU can check
// the kernels' indexing and barriers. It knows nothing of timing or of the memory model.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>

namespace emulator {

using Entry = void (*)(void** parameters);

struct Position {
  uint32_t thread = 0;
  dim3 block;
  dim3 grid;
};

// What each lane of a warp passes to an exchange.
using Lanes = std::array<std::array<uint64_t, 4>, 32>;

enum class Scope : uint8_t { kWarp, kBlock, kGrid };

const Position& position();
char* shared_memory();

// A barrier in two halves. wait() takes what arrive() returned.
uint32_t arrive(Scope scope);
void wait(Scope scope, uint32_t token);

const Lanes& exchange(const std::array<uint64_t, 4>& mine);

// A copy lands as late as its wait allows.
void start_copy(void* to, const void* from);
void commit_copies();
void await_copies(int pending);

// Stops the program unless an address is a multiple of 16.
void require_aligned(const void* pointer);

}  // namespace emulator
