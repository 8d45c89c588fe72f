#include "ops/schedule.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

namespace lowrank::op {
namespace {

enum Setting : uint8_t { kAuto, kFused, kChained };
constexpr std::array<std::string_view, 3> kNames{"auto", "fused", "chained"};

std::atomic<bool> in_distributed_job{false};

Setting parse(const std::string& name, const char* origin) {
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(),
                    "lowrank: expected schedule to be 'auto', 'fused' or 'chained', but got '",
                    name, "'", origin);
  return static_cast<Setting>(found - kNames.begin());
}

std::atomic<Setting>& setting() {
  static std::atomic<Setting> value = [] {
    const char* name = std::getenv("LOWRANK_SCHEDULE");
    return name == nullptr || *name == 0 ? kAuto : parse(name, " from LOWRANK_SCHEDULE");
  }();
  return value;
}

bool has_launcher() {
  static const char* const size = std::getenv("WORLD_SIZE");
  static const bool several = size != nullptr && std::strtol(size, nullptr, 10) > 1;
  return several;
}

}  // namespace

void set_schedule(const std::string& name) { setting() = parse(name, ""); }

std::string get_schedule() { return std::string(kNames.at(setting())); }

void set_distributed(bool distributed) {
  in_distributed_job.store(distributed, std::memory_order_relaxed);
}

// Fused saves the host a launch, and chained saves the device a microsecond. A cooperative launch
// also waits for all of its SMs, and a waiting collective may hold some of them.
Schedule choose_schedule(bool capturing) {
  const Setting now = setting();
  const bool chained =
      now == kAuto ? capturing || in_distributed_job || has_launcher() : now == kChained;
  return chained ? Schedule::kPdl : Schedule::kCooperative;
}

}  // namespace lowrank::op
