#include "torch/schedule.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <string_view>

namespace lowrank::op {
namespace {

enum Setting : uint8_t { kAuto, kFused, kChained };
constexpr std::array<std::string_view, 3> kNames{"auto", "fused", "chained"};

std::atomic<Setting> setting{kAuto};
std::atomic<bool> in_distributed_job{false};

}  // namespace

void set_schedule(const std::string& name) {
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(),
                    "lowrank: expected schedule to be 'auto', 'fused' or 'chained', but got '",
                    name, "'");
  setting = static_cast<Setting>(found - kNames.begin());
}

std::string get_schedule() { return std::string(kNames.at(setting)); }

void set_distributed(bool distributed) {
  in_distributed_job.store(distributed, std::memory_order_relaxed);
}

// Fused saves the host a launch, and chained saves the device a microsecond. A cooperative launch
// also waits for all of its SMs, and a waiting collective may hold some of them.
Schedule choose_schedule(bool capturing) {
  const Setting now = setting;
  const bool chained = now == kAuto ? capturing || in_distributed_job : now == kChained;
  return chained ? Schedule::kChained : Schedule::kFused;
}

}  // namespace lowrank::op
