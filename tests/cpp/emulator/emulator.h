// Runs CUDA blocks on the CPU, one coroutine a thread, so that a machine without a GPU can check
// the kernels' indexing and barriers. It knows nothing of timing or of the memory model.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace emulator {

using Entry = void (*)(void** parameters);

struct Position {
  uint32_t x = 0;  // Of the thread, in its block.
  uint32_t y = 0;
  uint32_t block_in_cluster = 0;
  dim3 block;
  dim3 grid;
  uint32_t block_threads = 0;
};

// What each lane of a warp passes to an exchange.
using Lanes = std::array<std::array<uint64_t, 4>, 32>;

enum class Scope : uint8_t { kWarp, kCluster, kGrid };

const Position& position();
char* shared_memory();
// That of a block of the cluster.
char* shared_memory_of(uint32_t block);

// A barrier in two halves.
void arrive(Scope scope);
void wait(Scope scope);

// A block's named barriers. bar_sync() returns the sum of the votes.
void bar_arrive(uint32_t barrier, uint32_t threads, int vote = 0);
int bar_sync(uint32_t barrier, uint32_t threads, int vote = 0);

const Lanes& exchange(const std::array<uint64_t, 4>& mine);

// A copy lands as late as its wait allows. Zeros follow its bytes, up to 16.
void start_copy(void* to, const void* from, int bytes);
void cp_async_commit();
void wait_for_copies(int pending);

// It stops the program to write to an mbarrier that is not initialized, or to end a block that has
// not received all that it is sent.
void mbarrier_init(uint64_t* mbarrier, int arrivals = 1);
void mbarrier_arrive(uint32_t block, uint64_t* mbarrier);
void mbarrier_expect_tx(uint64_t* mbarrier, uint32_t bytes);
void mbarrier_wait(uint64_t* mbarrier, int turn = 0);
void st_async(uint32_t block, void* shared, const void* value, int bytes, uint64_t* mbarrier);

// TMA, for a block of the cluster and a box that begins at a row, a column and a matrix. A copy is
// done on return, and load_box() returns its bytes.
uint32_t load_box(uint32_t block, void* to, const void* tensor_map, std::array<int, 3> corner);
void store_box(const void* from, const void* tensor_map, std::array<int, 3> corner);
void count_bytes(uint32_t block, uint64_t* mbarrier, uint32_t bytes);

// Where the 128-byte swizzle puts that byte of shared memory.
char* swizzled(ptrdiff_t offset);

[[noreturn]] void fail(const char* message);

// Stops the program unless an address is a multiple of that many bytes.
void require_aligned(const void* pointer, int bytes = 16);

}  // namespace emulator
