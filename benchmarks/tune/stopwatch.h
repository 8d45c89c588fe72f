// Cold time as in docs/performance.md, but quicker: fewer calls, with L2 flushed before a replay.
#pragma once

#include <functional>
#include <map>

#include "tune/text.h"

namespace lowrank::tune {

class Stopwatch {
 public:
  Stopwatch();

  const Device& device() const { return context_.device; }

  // Makes it the problem that is timed.
  void set_up(const Spec& spec);

  double floor_microseconds();
  double microseconds(const AnyPlan& plan);

 private:
  using Call = std::function<void(char* set)>;

  // A graph's calls, and the microseconds that each of their ticks takes alone.
  struct Length {
    int calls = 0;
    double tick = 0;
  };

  Length length_for(int64_t bytes, int least, int most);
  double replay(int calls, const Call& call);

  Context context_;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  char* pool_;
  unsigned* sink_;
  int64_t* index_;
  Spec spec_;
  int64_t set_bytes_ = 0;
  Length brief_;
  Length full_;
  std::map<bool, double> lags_;
};

}  // namespace lowrank::tune
