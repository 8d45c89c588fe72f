// The scheduler, and the few functions of the CUDA runtime that the library and its tests call.
#include "emulator.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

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

namespace emulator {
namespace {

constexpr int kSms = 6;
constexpr int kSharedPerSm = 228 << 10;
constexpr size_t kStackBytes = size_t{32} << 10;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "emulator: %s\n", message);
  std::abort();
}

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
};

struct Warp {
  Gate gate{32};
  std::array<Lanes, 2> lanes{};
};

struct Block {
  explicit Block(const cudaLaunchConfig_t& config)
      : shared(config.dynamicSmemBytes), gate{config.blockDim.x}, warps(config.blockDim.x / 32) {}
  Fenced shared;
  Gate gate;
  std::vector<Warp> warps;
};

using Copies = std::vector<std::pair<void*, const void*>>;

struct Thread {
  Position position;
  Block* block = nullptr;
  jmp_buf resume{};
  bool started = false;
  bool done = false;
  Copies open;
  std::vector<Copies> committed;
};

// The blocks that are resident together: one, or a cooperative grid.
struct Team {
  Entry entry = nullptr;
  void** parameters = nullptr;
  std::deque<Block> blocks;
  std::vector<Thread> threads;
  Gate gate;
  bool cooperative = false;
  uint64_t progress = 0;
};

Team* team = nullptr;
Thread* current = nullptr;
jmp_buf scheduler;
std::map<void*, std::unique_ptr<Fenced>> allocations;

// _longjmp, unlike swapcontext, makes no system call.
void yield() {
  if (_setjmp(current->resume) == 0) _longjmp(scheduler, 1);
}

void thread_main() {
  team->entry(team->parameters);
  current->done = true;
  ++team->progress;
  _longjmp(scheduler, 1);
}

void resume(Thread& thread, size_t number) {
  static std::vector<std::vector<char>> stacks;
  current = &thread;
  if (_setjmp(scheduler) != 0) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  if (stacks.size() <= number) stacks.resize(number + 1, std::vector<char>(kStackBytes));
  static ucontext_t context;
  static const int ready = getcontext(&context);
  if (ready != 0) fail("getcontext failed");
  context.uc_stack = {stacks[number].data(), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

void run(Team& running) {
  team = &running;
  running.gate.members = running.threads.size();
  for (bool unfinished = true; unfinished;) {
    const uint64_t before = running.progress;
    unfinished = false;
    for (size_t i = 0; i < running.threads.size(); ++i) {
      if (!running.threads[i].done) resume(running.threads[i], i);
      unfinished |= !running.threads[i].done;
    }
    if (unfinished && running.progress == before) fail("deadlock");
  }
  team = nullptr;
}

Gate& gate_of(Scope scope) {
  if (scope == Scope::kWarp) return current->block->warps[current->position.thread / 32].gate;
  if (scope == Scope::kBlock) return current->block->gate;
  if (!team->cooperative) fail("the launch does not allow this barrier");
  return team->gate;
}

}  // namespace

const Position& position() { return current->position; }
char* shared_memory() { return current->block->shared.data(); }

uint32_t arrive(Scope scope) {
  Gate& gate = gate_of(scope);
  const uint32_t token = gate.generation;
  ++team->progress;
  if (++gate.arrived == gate.members) {
    gate.arrived = 0;
    ++gate.generation;
  }
  return token;
}

void wait(Scope scope, uint32_t token) {
  while (gate_of(scope).generation == token) yield();
}

const Lanes& exchange(const std::array<uint64_t, 4>& mine) {
  Warp& warp = current->block->warps[current->position.thread / 32];
  Lanes& lanes = warp.lanes[warp.gate.generation % 2];
  lanes[current->position.thread % 32] = mine;
  wait(Scope::kWarp, arrive(Scope::kWarp));
  return lanes;
}

void require_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16 != 0) fail("misaligned address");
}

void start_copy(void* to, const void* from) {
  require_aligned(to);
  require_aligned(from);
  std::memset(to, 0xff, 16);
  current->open.emplace_back(to, from);
}

void commit_copies() { current->committed.push_back(std::exchange(current->open, {})); }

void await_copies(int pending) {
  while (std::ssize(current->committed) > pending) {
    for (const auto& [to, from] : current->committed.front()) std::memcpy(to, from, 16);
    current->committed.erase(current->committed.begin());
  }
}

}  // namespace emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** parameters) {
  using namespace emulator;
  const dim3 grid = config->gridDim;
  const unsigned blocks = grid.x * grid.y * grid.z;
  bool cooperative = false;
  for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    cooperative |= attribute.id == cudaLaunchAttributeCooperative;
  }
  if (blocks == 0) return cudaErrorInvalidConfiguration;
  const unsigned together = cooperative ? blocks : 1;
  if (cooperative && blocks > 2 * kSms) return cudaErrorCooperativeLaunchTooLarge;
  for (unsigned first = 0; first < blocks; first += together) {
    Team running{reinterpret_cast<Entry>(const_cast<void*>(function)), parameters};
    running.cooperative = cooperative;
    for (unsigned i = first; i < first + together; ++i) {
      Block& block = running.blocks.emplace_back(*config);
      const dim3 where(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
      for (unsigned thread = 0; thread < config->blockDim.x; ++thread) {
        running.threads.push_back({{thread, where, grid}, &block});
      }
    }
    run(running);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> facts{
      {cudaDevAttrMultiProcessorCount, emulator::kSms},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, emulator::kSharedPerSm},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, emulator::kSharedPerSm - 1024},
      {cudaDevAttrCooperativeLaunch, 1}};
  *value = facts.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  attributes->ptxVersion = 90;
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

cudaError_t cudaGetLastError() { return cudaSuccess; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
