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

}  // namespace

void set_schedule(const std::string& name) { setting() = parse(name, ""); }

std::string get_schedule() { return std::string(kNames.at(setting())); }

Schedule current_schedule() {
  return setting() == kFused ? Schedule::kCooperative : Schedule::kPdl;
}

}  // namespace lowrank::op
