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
  uint32_t team = 0;
  uint32_t rank = 0;  // Of the block, in its cluster.
  dim3 block;
  dim3 grid;
};

// What each lane of a warp passes to an exchange.
using Lanes = std::array<std::array<uint64_t, 4>, 32>;

enum class Scope : uint8_t { kWarp, kTeam, kCluster, kGrid };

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

// The mailboxes of ptx.cuh. It stops the program to send to one that is not open, or to end a block
// that has not received all that it is sent.
void open_mailbox(uint64_t* mailbox);
void expect_delivery(uint64_t* mailbox, uint32_t bytes);
void await_delivery(uint64_t* mailbox, uint32_t number);
void send(uint32_t rank, void* shared, const void* value, int bytes, uint64_t* mailbox);

// Stops the program unless an address is a multiple of 16.
void require_aligned(const void* pointer);

}  // namespace emulator
