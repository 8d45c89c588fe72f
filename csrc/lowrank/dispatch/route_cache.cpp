// Each thread remembers its routes, since a search takes longer than a launch.
#include <unordered_map>
#include <utility>

#include "lowrank/dispatch/route.h"

namespace lowrank {
namespace {

uint64_t hash_of(std::initializer_list<int64_t> parts) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15U;
  uint64_t hash = 0;
  for (const int64_t part : parts) hash = (hash + static_cast<uint64_t>(part)) * kGoldenRatio;
  return hash;
}

struct Hash {
  size_t operator()(const std::pair<Shape, Device>& key) const {
    const Shape& shape = key.first;
    return hash_of({shape.n, shape.k, shape.m, shape.vectors, shape.batch, shape.pairs,
                    shape.x.span, shape.total_rank, shape.index_repeat, shape.factor[kDown].span,
                    shape.factor[kUp].span});
  }

  size_t operator()(const std::pair<BackwardShape, Device>& key) const {
    const BackwardShape& shape = key.first;
    return hash_of({shape.n, shape.k, shape.m, shape.vectors, shape.pairs, shape.dy.span});
  }
};

template <class AnyShape>
auto remembered_route(const AnyShape& shape, const Device& device) {
  // About 40 MB. A server meets each of its layers' shapes with every number of rows.
  constexpr size_t kMaxRoutes = 32768;
  using Key = std::pair<AnyShape, Device>;
  thread_local std::unordered_map<Key, decltype(make_route(shape, device)), Hash> routes;
  const Key key{shape, device};
  if (const auto found = routes.find(key); found != routes.end()) return found->second;
  if (routes.size() >= kMaxRoutes) {
    // Any one will do. Dropping all, or the oldest, would leave a long cycle of shapes no hits.
    size_t bucket = routes.bucket(key);
    while (routes.bucket_size(bucket) == 0) bucket = (bucket + 1) % routes.bucket_count();
    routes.erase(Key(routes.begin(bucket)->first));
  }
  return routes.emplace(key, make_route(shape, device)).first->second;
}

}  // namespace

Route route(const Problem& problem, const Device& device) {
  return remembered_route(shape_of(problem), device);
}

BackwardRoute route(const BackwardProblem& problem, const Device& device) {
  return remembered_route(shape_of(problem), device);
}

}  // namespace lowrank
