#include "lowrank/dispatch/plan_cache.h"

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
         {shape.n, shape.k, shape.m, shape.vectors, shape.batch, shape.pairs, shape.x.span,
          shape.total_rank, shape.index_repeat, shape.factor[kDown].span, shape.factor[kUp].span}) {
      hash = (hash + static_cast<uint64_t>(part)) * kGoldenRatio;
    }
    return hash;
  }
};

}  // namespace

const AnyPlan& cached_plan(const Shape& shape, const Device& device) {
  // About 15 MB. A server meets each of its layers' shapes with every number of rows.
  constexpr size_t kMostPlans = 32768;
  thread_local std::unordered_map<Key, AnyPlan, Hash> plans;
  const Key key{shape, device};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() >= kMostPlans) {
    // Any one will do. Dropping all, or the oldest, would leave a long cycle of shapes no hits.
    size_t bucket = plans.bucket(key);
    while (plans.bucket_size(bucket) == 0) bucket = (bucket + 1) % plans.bucket_count();
    plans.erase(Key(plans.begin(bucket)->first));
  }
  return plans.emplace(key, make_plan(shape, device)).first->second;
}

}  // namespace lowrank
