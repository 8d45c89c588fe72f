#include "tune/stopwatch.h"

#include <random>

#include "floor.h"
#include "lowrank/api.h"
#include "lowrank/runtime/query.h"

namespace lowrank::tune {
namespace {

constexpr int64_t kPoolBytes = int64_t{4} << 30;
constexpr int64_t kFlushBytes = int64_t{128} << 20;

template <class T>
T* allocate(int64_t bytes) {
  void* pointer = nullptr;
  check_cuda(cudaMalloc(&pointer, bytes));
  return static_cast<T*>(pointer);
}

}  // namespace

Stopwatch::Stopwatch()
    : context_{device_facts(0), Schedule::kPdl, nullptr, allocate<char>(kFlushBytes)},
      pool_(allocate<char>(kPoolBytes)),
      sink_(allocate<unsigned>(8)),
      index_(allocate<int64_t>(1 << 20)) {
  check_cuda(cudaStreamCreate(&context_.stream));
  check_cuda(cudaEventCreate(&start_));
  check_cuda(cudaEventCreate(&stop_));
  // Bits that are modest numbers in every type.
  std::vector<uint16_t> noise(size_t{8} << 20);
  std::ranges::generate(
      noise, [random = std::mt19937()]() mutable { return (random() & 0x83ff) | 0x3c00; });
  const auto bytes = static_cast<int64_t>(noise.size() * 2);
  check_cuda(cudaMemcpy(pool_, noise.data(), bytes, cudaMemcpyHostToDevice));
  for (int64_t at = bytes; at < kPoolBytes; at += bytes) {
    check_cuda(cudaMemcpy(pool_ + at, pool_, bytes, cudaMemcpyDeviceToDevice));
  }
}

void Stopwatch::set_up(const Spec& spec) {
  spec_ = spec;
  std::vector<int64_t> index(spec.vectors);
  for (int64_t i = 0; i < spec.vectors; ++i) index[i] = i % std::max(1, spec.pairs);
  std::shuffle(index.begin(), index.begin() + ceil_div<int64_t>(spec.vectors, spec.repeat),
               std::mt19937());
  check_cuda(cudaMemcpy(index_, index.data(), index.size() * 8, cudaMemcpyHostToDevice));
  char* end = pool_;
  spec.place(end, index_);
  set_bytes_ = end - pool_;
  brief_ = length_for(int64_t{400} << 20, 4, 24);
  full_ = length_for(int64_t{200} << 20, brief_.calls, 200);
  lags_.clear();
}

double Stopwatch::floor_microseconds() {
  const auto call = [&](char* set) {
    check_cuda(lowrank_read_only(set, set_bytes_, sink_, context_.stream));
  };
  return replay(brief_.calls, call) - brief_.tick;
}

double Stopwatch::microseconds(const AnyPlan& plan) {
  if (workspace_bytes(plan) > kFlushBytes) return gemv::Estimate{}.microseconds;
  const Shape shape = spec_.shape();
  const auto call = [&](char* set) { launch(spec_.place(set, index_), shape, plan, context_); };
  const double time = replay(brief_.calls, call) - brief_.tick;
  // A long graph slows two launches more than one. It takes long to build, so each of the two
  // kinds is timed in one once, and the difference is added to the rest.
  const bool is_one_launch =
      explain(shape, plan, context_).find("one plain launch") != std::string::npos;
  const auto [lag, fresh] = lags_.try_emplace(is_one_launch);
  if (fresh && full_.calls > brief_.calls) {
    lag->second = replay(full_.calls, call) - full_.tick - time;
  }
  return time + lag->second;
}

Stopwatch::Length Stopwatch::length_for(int64_t bytes, int least, int most) {
  const auto calls = static_cast<int>(std::clamp<int64_t>(bytes / set_bytes_, least, most));
  return {calls, replay(calls, [](char*) {})};
}

// The least microseconds a call, each after a tick and on its own input set.
double Stopwatch::replay(int calls, const Call& call) {
  cudaStream_t stream = context_.stream;
  const int64_t sets = std::max<int64_t>(1, (kPoolBytes - kFlushBytes) / set_bytes_);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; ++i) {
    check_cuda(lowrank_tick(sink_, stream));
    call(pool_ + i % sets * set_bytes_);
  }
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&runnable, graph));
  float least = 1e9;
  for (int round = 0; round < 3; ++round) {
    check_cuda(lowrank_flush(pool_ + kPoolBytes - kFlushBytes, kFlushBytes, sink_, stream));
    check_cuda(cudaEventRecord(start_, stream));
    check_cuda(cudaGraphLaunch(runnable, stream));
    check_cuda(cudaEventRecord(stop_, stream));
    check_cuda(cudaEventSynchronize(stop_));
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start_, stop_));
    least = std::min(least, milliseconds);
  }
  check_cuda(cudaGraphExecDestroy(runnable));
  check_cuda(cudaGraphDestroy(graph));
  return least * 1e3 / calls;
}

}  // namespace lowrank::tune
