#include "lowrank/plan_cache.h"

#include <unordered_map>
#include <utility>

namespace lowrank {
namespace {

using Key = std::pair<Shape, Device>;

struct Hash {
  size_t operator()(const Key& key) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15U;
    const Shape& shape = key.first;
    uint64_t hash = 0;
    for (const int64_t part :
         {shape.n, shape.k, shape.m, shape.vectors, shape.batch, shape.pairs, shape.x.span}) {
      hash = (hash + static_cast<uint64_t>(part)) * kGoldenRatio;
    }
    return hash;
  }
};

}  // namespace

const Plan& cached_plan(const Shape& shape, const Device& device) {
  constexpr size_t kMostPlans = 2048;
  thread_local std::unordered_map<Key, Plan, Hash> plans;
  const Key key{shape, device};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() >= kMostPlans) plans.clear();
  return plans.emplace(key, make_plan(shape, device)).first->second;
}

}  // namespace lowrank
