// The scheduler, and the few functions of the CUDA runtime that the library and its tests call.
#include "emulator.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "../stale_memory.h"
#include "lowrank/api.h"
#include "lowrank/runtime/query.h"

namespace emulator {
namespace {

constexpr int kSms = 6;
constexpr int kSharedPerSm = 228 << 10;
// It is no multiple of a page, so that the stacks of a warp fall in different sets of the cache.
constexpr size_t kStackBytes = (size_t{32} << 10) + 1136;

// Memory that is full of NaN and ends at a page that faults.
class Fenced {
 public:
  explicit Fenced(size_t bytes) {
    const auto page = static_cast<size_t>(getpagesize());
    bytes = (bytes + 15) / 16 * 16;
    size_ = (bytes + page - 1) / page * page + page;
    base_ = static_cast<char*>(
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::memset(base_, 0xff, size_);
    mprotect(base_ + size_ - page, page, PROT_NONE);
    data_ = base_ + size_ - page - bytes;
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(base_, size_); }
  char* data() const { return data_; }

 private:
  size_t size_;
  char* base_;
  char* data_;
};

struct Gate {
  size_t members = 0;
  size_t arrived = 0;
  uint32_t generation = 0;
  std::array<int, 2> votes{};  // Of the even and the odd generations.
};

struct Warp {
  Gate gate{32};
  std::array<Lanes, 2> lanes{};
};

struct Mbarrier {
  int arrivals = 1;  // That complete a turn.
  int arrived = 0;
  int64_t due = 0;     // Bytes.
  uint32_t turns = 0;  // That are complete.
};

struct Block;

struct Cluster {
  Gate gate;
  std::vector<Block*> blocks;
};

struct Block {
  Block(const cudaLaunchConfig_t& config, Cluster* cluster)
      : shared(config.dynamicSmemBytes),
        warps(config.blockDim.x * config.blockDim.y / 32),
        cluster(cluster) {}

  Fenced shared;
  std::array<Gate, 16> barriers{};
  std::vector<Warp> warps;
  std::map<ptrdiff_t, Mbarrier> mbarriers;
  Cluster* cluster;
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  Position position;
  Block* block = nullptr;
  Warp* warp = nullptr;
  bool done = false;
  // While this counter still has this value, the thread waits.
  const uint32_t* awaited = nullptr;
  uint32_t awaited_value = 0;
  std::array<uint32_t, 3> arrived_in{};  // By scope: the generation of its last arrival.
  std::vector<Copy> open;
  std::vector<std::vector<Copy>> committed;
};

// The blocks that are resident together: a cluster, or a cooperative grid.
struct Wave {
  Entry entry = nullptr;
  void** parameters = nullptr;
  std::deque<Cluster> clusters;
  std::deque<Block> blocks;
  std::vector<Thread> threads;
  Gate gate;
  bool cooperative = false;
};

// A stack, and where its code stopped. The i-th fiber runs the i-th thread of every wave.
struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  jmp_buf resume{};
  bool started = false;
};

Wave* wave = nullptr;
Thread* current = nullptr;
Fiber* fiber = nullptr;
jmp_buf scheduler;
std::map<void*, std::unique_ptr<Fenced>> allocations;

// _longjmp, unlike swapcontext, makes no system call.
void yield() {
  if (_setjmp(fiber->resume) == 0) _longjmp(scheduler, 1);
}

void wait_while_equal(const uint32_t& counter, uint32_t value) {
  if (counter != value) return;
  current->awaited = &counter;
  current->awaited_value = value;
  yield();
  current->awaited = nullptr;
}

bool can_run(const Thread& thread) {
  return !thread.done && (thread.awaited == nullptr || *thread.awaited != thread.awaited_value);
}

void fiber_main() {
  while (true) {
    wave->entry(wave->parameters);
    current->done = true;
    yield();
  }
}

void resume(size_t number) {
  static std::vector<std::unique_ptr<Fiber>> fibers;
  while (fibers.size() <= number) fibers.push_back(std::make_unique<Fiber>());
  current = &wave->threads[number];
  fiber = fibers[number].get();
  if (_setjmp(scheduler) != 0) return;
  if (fiber->started) _longjmp(fiber->resume, 1);
  fiber->started = true;
  static ucontext_t context;
  if (getcontext(&context) != 0) fail("getcontext failed");
  context.uc_stack = {fiber->stack.data(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Runs a warp until it must wait for another, and returns whether it moved. A warp that gets so far
// ahead shows a missing barrier, and its stacks stay in the CPU's cache.
bool run_warp(size_t first) {
  for (bool has_moved = false;; has_moved = true) {
    bool moves = false;
    for (size_t i = first; i < first + 32; ++i) {
      if (!can_run(wave->threads[i])) continue;
      resume(i);
      moves = true;
    }
    if (!moves) return has_moved;
  }
}

void run(Wave& running) {
  wave = &running;
  running.gate.members = running.threads.size();
  for (bool moves = true; std::exchange(moves, false);) {
    for (size_t first = 0; first < running.threads.size(); first += 32) moves |= run_warp(first);
  }
  if (!std::ranges::all_of(running.threads, &Thread::done)) fail("deadlock");
  for (const Block& block : running.blocks) {
    for (const auto& [offset, mbarrier] : block.mbarriers) {
      if (mbarrier.due != 0) fail("a block ended before all that it was sent had come");
    }
  }
  wave = nullptr;
}

Block& block_of(uint32_t in_cluster) { return *current->block->cluster->blocks.at(in_cluster); }

Mbarrier& mbarrier_of(Block& block, const uint64_t* address) {
  const auto found = block.mbarriers.find(reinterpret_cast<const char*>(address) - shared_memory());
  if (found == block.mbarriers.end()) fail("the mbarrier is not initialized");
  return found->second;
}

void count(Mbarrier& mbarrier, int64_t bytes) {
  mbarrier.due += bytes;
  if (mbarrier.arrived < mbarrier.arrivals || mbarrier.due != 0) return;
  mbarrier.arrived = 0;
  ++mbarrier.turns;
}

Gate& gate_of(Scope scope) {
  if (scope == Scope::kWarp) return current->warp->gate;
  if (scope == Scope::kCluster) return current->block->cluster->gate;
  if (!wave->cooperative) fail("the launch does not allow this barrier");
  return wave->gate;
}

void arrive_at(Gate& gate) {
  if (++gate.arrived < gate.members) return;
  gate.arrived = 0;
  gate.votes[++gate.generation % 2] = 0;
}

}  // namespace

void fail(const char* message) {
  std::fprintf(stderr, "emulator: %s\n", message);
  std::abort();
}

const Position& position() { return current->position; }

char* shared_memory() { return current->block->shared.data(); }

char* shared_memory_of(uint32_t block) { return block_of(block).shared.data(); }

void arrive(Scope scope) {
  current->arrived_in[static_cast<size_t>(scope)] = gate_of(scope).generation;
  arrive_at(gate_of(scope));
}

void wait(Scope scope) {
  wait_while_equal(gate_of(scope).generation, current->arrived_in[static_cast<size_t>(scope)]);
}

void bar_arrive(uint32_t barrier, uint32_t threads, int vote) {
  Gate& gate = current->block->barriers.at(barrier);
  if (gate.arrived > 0 && gate.members != threads) fail("threads disagree on a barrier's size");
  gate.members = threads;
  gate.votes[gate.generation % 2] += vote;
  arrive_at(gate);
}

int bar_sync(uint32_t barrier, uint32_t threads, int vote) {
  const Gate& gate = current->block->barriers.at(barrier);
  const uint32_t generation = gate.generation;
  bar_arrive(barrier, threads, vote);
  wait_while_equal(gate.generation, generation);
  return gate.votes[generation % 2];
}

void mbarrier_init(uint64_t* mbarrier, int arrivals) {
  current->block->mbarriers[reinterpret_cast<char*>(mbarrier) - shared_memory()] = {arrivals};
}

void mbarrier_arrive(uint32_t block, uint64_t* mbarrier) {
  Mbarrier& other = mbarrier_of(block_of(block), mbarrier);
  ++other.arrived;
  count(other, 0);
}

void mbarrier_expect_tx(uint64_t* mbarrier, uint32_t bytes) {
  Mbarrier& own = mbarrier_of(*current->block, mbarrier);
  ++own.arrived;
  count(own, bytes);
}

void count_bytes(uint32_t block, uint64_t* mbarrier, uint32_t bytes) {
  count(mbarrier_of(block_of(block), mbarrier), -int64_t{bytes});
}

void mbarrier_wait(uint64_t* mbarrier, int turn) {
  const uint32_t& turns = mbarrier_of(*current->block, mbarrier).turns;
  while ((turns + turn) % 2 == 0) wait_while_equal(turns, turns);
}

void st_async(uint32_t block, void* shared, const void* value, int bytes, uint64_t* mbarrier) {
  require_aligned(shared, bytes);
  Block& other = block_of(block);
  std::memcpy(other.shared.data() + (static_cast<char*>(shared) - shared_memory()), value, bytes);
  count(mbarrier_of(other, mbarrier), -bytes);
}

const Lanes& exchange(const std::array<uint64_t, 4>& mine) {
  Lanes& lanes = current->warp->lanes[current->warp->gate.generation % 2];
  lanes[current->position.x % 32] = mine;
  arrive(Scope::kWarp);
  wait(Scope::kWarp);
  return lanes;
}

void require_aligned(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes != 0) fail("misaligned address");
}

void start_copy(void* to, const void* from, int bytes) {
  require_aligned(to);
  require_aligned(from);
  std::memset(to, 0xff, 16);
  current->open.push_back({to, from, bytes});
}

void cp_async_commit() { current->committed.push_back(std::exchange(current->open, {})); }

void wait_for_copies(int pending) {
  while (std::ssize(current->committed) > pending) {
    for (const auto& [to, from, bytes] : current->committed.front()) {
      std::memset(to, 0, 16);
      std::memcpy(to, from, bytes);
    }
    current->committed.erase(current->committed.begin());
  }
}

}  // namespace emulator

bool lowrank::is_emulated() { return true; }

const void* lowrank::empty_kernel_handle() { return nullptr; }

// Every block here starts with NaN in its shared memory.
void lowrank::testing::fill_shared_memory_with_nan(const Device& /*device*/) {}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** parameters) {
  using namespace emulator;
  const dim3 grid = config->gridDim;
  const unsigned blocks = grid.x * grid.y * grid.z;
  bool cooperative = false;
  unsigned cluster = 1;
  for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    cooperative |= attribute.id == cudaLaunchAttributeCooperative;
    if (attribute.id == cudaLaunchAttributeClusterDimension) cluster = attribute.val.clusterDim.x;
  }
  if (blocks == 0 || grid.x % cluster != 0) return cudaErrorInvalidConfiguration;
  const unsigned together = cooperative ? blocks : cluster;
  if (cooperative && blocks > 2 * std::max<unsigned>(kSms, cluster))
    return cudaErrorCooperativeLaunchTooLarge;
  for (unsigned first = 0; first < blocks; first += together) {
    Wave running{reinterpret_cast<Entry>(const_cast<void*>(function)), parameters};
    running.cooperative = cooperative;
    running.threads.reserve(size_t{together} * config->blockDim.x * config->blockDim.y);
    for (unsigned i = first; i < first + together; ++i) {
      if (i % cluster == 0) running.clusters.emplace_back();
      Cluster& own = running.clusters.back();
      Block& block = running.blocks.emplace_back(*config, &own);
      own.blocks.push_back(&block);
      const dim3 where(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
      const dim3 size = config->blockDim;
      for (unsigned thread = 0; thread < size.x * size.y; ++thread, ++own.gate.members) {
        running.threads.push_back(
            {{thread % size.x, thread / size.x, i % cluster, where, grid, size.x * size.y},
             &block,
             &block.warps[thread / 32]});
      }
    }
    run(running);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> facts{
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, emulator::kSms},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, emulator::kSharedPerSm},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, emulator::kSharedPerSm - 1024},
      {cudaDevAttrMemoryClockRate, 2'000'000},
      {cudaDevAttrGlobalMemoryBusWidth, 256},
      {cudaDevAttrCooperativeLaunch, 1}};
  *value = facts.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = lowrank::kSm90aBlockLimit;
  return cudaSuccess;
}

// There is always room for one, so that every size is tested.
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* /*function*/,
                                           const cudaLaunchConfig_t* config) {
  *clusters = std::max(1U, emulator::kSms / config->attrs[0].val.clusterDim.x);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  auto memory = std::make_unique<emulator::Fenced>(bytes);
  *pointer = memory->data();
  emulator::allocations[*pointer] = std::move(memory);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  emulator::allocations.erase(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*function*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return "the emulator refused a launch"; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
