// Times the planner's choices on the GPU, for benchmarks/fit_costs.py.
//
//   lowrank_tune < problems       prints "problem | choice | cold us | floor us | role" for each
//                                 of many choices
//   lowrank_tune terms < timings  adds the cost model's terms to each line; needs no GPU
//
// A problem is "n k m vectors factor_type vector_type layout pairs". Types count as DType does. The
// layout's bits make B, A and X column-major.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "floor.h"
#include "lowrank/choice.h"
#include "lowrank/cost.h"
#include "lowrank/launch.h"

namespace lowrank {
namespace {

constexpr int64_t kPoolBytes = int64_t{2} << 30;
constexpr int64_t kFlushBytes = int64_t{128} << 20;
constexpr Device kH100{132, 228 << 10, 227 << 10, 90, true, {132, 66, 30, 15, 7}};

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
T* allocate(int64_t bytes) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes));
  return static_cast<T*>(pointer);
}

struct Spec {
  int64_t n = 0, k = 0, m = 0, vectors = 0;
  int factor_type = 0, vector_type = 0, layout = 0, pairs = 0;

  // Lays the operands out from `base`, and moves it past them.
  Problem place(char*& base, const void* index) const {
    const auto matrix = [&](int64_t rows, int64_t cols, int type, bool column_major, int count) {
      const Matrix result{base,
                          column_major ? 1 : cols,
                          column_major ? rows : 1,
                          {0, count > 0 ? rows * cols : 0},
                          static_cast<DType>(type)};
      base += round_up<int64_t>(rows * cols * std::max(1, count) * size_of(result.type), 512);
      return result;
    };
    Problem problem{n, k, m, vectors};
    problem.factor = {matrix(k, m, factor_type, (layout & 1) != 0, pairs),
                      matrix(n, k, factor_type, (layout & 2) != 0, pairs)};
    problem.x = matrix(m, vectors, vector_type, (layout & 4) != 0, 0);
    problem.y = matrix(n, vectors, vector_type, (layout & 4) != 0, 0);
    if (pairs > 0) problem.index = {index, 1, 1, pairs};
    return problem;
  }
};

std::istream& operator>>(std::istream& in, Spec& s) {
  return in >> s.n >> s.k >> s.m >> s.vectors >> s.factor_type >> s.vector_type >> s.layout >>
         s.pairs;
}

Choice read_choice(std::istream& in) {
  Choice c;
  in >> c.group >> c.standalone;
  for (Cut& cut : c.cut) in >> cut.rows >> cut.splits >> cut.peers;
  return c;
}

std::string text_of(const Choice& c) {
  std::ostringstream out;
  out << c.group << ' ' << c.standalone;
  for (const Cut& cut : c.cut) out << "  " << cut.rows << ' ' << cut.splits << ' ' << cut.peers;
  return out.str();
}

// Cold time as in docs/performance.md, but quicker: fewer calls, with L2 flushed before a replay.
class Bench {
 public:
  Bench() {
    check(query_device(target_.device));
    check(cudaStreamCreate(&target_.stream));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
    target_.schedule = Schedule::kChained;
    target_.scratch = allocate<char>(kFlushBytes);
    // Bits that are modest numbers in every type.
    std::vector<uint16_t> noise(size_t{8} << 20);
    std::ranges::generate(
        noise, [random = std::mt19937()]() mutable { return random() & 0x83ff | 0x3c00; });
    const auto bytes = static_cast<int64_t>(noise.size() * 2);
    check(cudaMemcpy(pool_, noise.data(), bytes, cudaMemcpyHostToDevice));
    for (int64_t at = bytes; at < kPoolBytes; at += bytes) {
      check(cudaMemcpy(pool_ + at, pool_, bytes, cudaMemcpyDeviceToDevice));
    }
  }

  void tune(const std::string& line) {
    Spec spec;
    std::istringstream(line) >> spec;
    std::vector<int64_t> index(spec.vectors);
    for (int64_t i = 0; i < spec.vectors; ++i) index[i] = i % std::max(1, spec.pairs);
    check(cudaMemcpy(index_, index.data(), index.size() * 8, cudaMemcpyHostToDevice));
    char* end = pool_;
    const Shape shape = shape_of(spec.place(end, index_));
    set_bytes_ = end - pool_;
    const Length brief = length_for(int64_t{400} << 20, 4, 24);
    const Length full = length_for(int64_t{200} << 20, brief.calls, 200);
    const double floor = cold(brief, [&](char* set) {
      check(lowrank_read_only(set, set_bytes_, sink_, target_.stream));
    });

    std::map<std::string, double> seen;
    // A long graph slows two launches more than one. It takes long to build, so each kind of plan
    // is timed in one once, and the difference is added to the rest.
    std::array<std::optional<double>, 2> lags;
    const auto measure = [&](const Choice& choice, const std::string& role) {
      const std::optional<Plan> plan = plan_of(shape, target_.device, choice);
      if (!plan || plan->scratch_bytes > kFlushBytes) return 1e9;
      const auto [entry, fresh] = seen.try_emplace(text_of(choice));
      if (!fresh) return entry->second;
      const auto call = [&](char* set) {
        check(launch(spec.place(set, index_), shape, *plan, target_));
      };
      const double time = cold(brief, call);
      std::optional<double>& lag = lags.at(choice.standalone ? 1 : 0);
      if (!lag) lag = full.calls > brief.calls ? cold(full, call) - time : 0;
      entry->second = time + *lag;
      std::cout << line << " | " << text_of(choice) << " | " << entry->second << " | " << floor
                << " | " << role << '\n';
      return entry->second;
    };
    search(shape, measure);
  }

 private:
  using Measure = std::function<double(const Choice&, const std::string&)>;
  using Call = std::function<void(char*)>;

  // A graph's calls, and the microseconds that each of their ticks takes alone.
  struct Length {
    int calls;
    double tick;
  };

  Length length_for(int64_t bytes, int least, int most) {
    const auto calls = static_cast<int>(std::clamp<int64_t>(bytes / set_bytes_, least, most));
    return {calls, replay(calls, [](char*) {})};
  }

  double cold(const Length& length, const Call& call) {
    return replay(length.calls, call) - length.tick;
  }

  // In each menu, from the planner's own choice. What it thinks far worse than that is not timed.
  void search(const Shape& shape, const Measure& measure) const {
    constexpr double kMostRatio = 1.3;
    const Device& device = target_.device;
    const std::optional<Choice> planned = best_choice(shape, device);
    if (!planned) return;
    double best = measure(*planned, "planned");
    for (const Menu& menu : menus(shape, device)) {
      Offer start = best_offer(shape, device, menu);
      const double most =
          kMostRatio * std::exchange(start.microseconds, measure(start.choice, "tiles"));
      if (start.microseconds > kMostRatio * best) continue;
      const auto cost = [&](const Choice& choice) {
        const std::optional<Plan> plan = plan_of(shape, device, choice);
        const bool hopeful = plan && kernel_microseconds(shape, device, *plan) < most;
        return hopeful ? measure(choice, "tiles") : Offer{}.microseconds;
      };
      best = std::min(best, descend(menu, descend(menu, start, cost), cost).microseconds);
    }
  }

  // The least microseconds a call, each after a tick and on its own input set.
  double replay(int calls, const Call& call) {
    cudaStream_t stream = target_.stream;
    const int64_t sets = std::max<int64_t>(1, (kPoolBytes - kFlushBytes) / set_bytes_);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) {
      check(lowrank_tick(sink_, stream));
      call(pool_ + i % sets * set_bytes_);
    }
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&runnable, graph));
    float least = 1e9;
    for (int round = 0; round < 3; ++round) {
      check(lowrank_read_only(pool_ + kPoolBytes - kFlushBytes, kFlushBytes, sink_, stream));
      check(cudaEventRecord(start_, stream));
      check(cudaGraphLaunch(runnable, stream));
      check(cudaEventRecord(stop_, stream));
      check(cudaEventSynchronize(stop_));
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start_, stop_));
      least = std::min(least, milliseconds);
    }
    check(cudaGraphExecDestroy(runnable));
    check(cudaGraphDestroy(graph));
    return least * 1e3 / calls;
  }

  Target target_;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  char* pool_ = allocate<char>(kPoolBytes);
  unsigned* sink_ = allocate<unsigned>(8);
  int64_t* index_ = allocate<int64_t>(1 << 20);
  int64_t set_bytes_ = 0;
};

void print_terms(const std::string& line) {
  Spec spec;
  char bar = 0;
  std::istringstream in(line);
  in >> spec >> bar;
  const Choice choice = read_choice(in);
  char* base = nullptr;
  const Shape shape = shape_of(spec.place(base, &spec));
  const std::optional<Plan> plan = plan_of(shape, kH100, choice);
  if (!plan) return;
  std::cout << line << " | " << cost_model(shape, *plan) << " |";
  for (const double term : cost_terms(shape, kH100, *plan)) std::cout << ' ' << term;
  std::cout << '\n';
}

}  // namespace
}  // namespace lowrank

int main(int count, char** /*arguments*/) try {
  std::optional<lowrank::Bench> bench;
  if (count == 1) bench.emplace();
  for (std::string line; std::getline(std::cin, line); std::cout.flush()) {
    bench ? bench->tune(line) : lowrank::print_terms(line);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "lowrank_tune: " << error.what() << '\n';
  return 1;
}
