// Which factors and which vectors a block works on. A group has:
//   source(args, phase)      its factor
//   for_each_turn(..., f)    calls f(vectors) for each set that a task multiplies at once
//   scale(vector)            what multiplies the product
#pragma once

#include "lowrank/kernels/task.cuh"
#include "lowrank/kernels/team.cuh"
#include "lowrank/kernels/terms.cuh"

namespace lowrank {

// blockIdx.z is the problem, and blockIdx.y a run of its vectors.
template <class T, int kVectors>
class PlainGroup {
 public:
  Place place;
  int64_t first_partial = 0;
  int64_t x_offset = 0;
  int64_t y_offset = 0;

  LOWRANK_DEVICE PlainGroup(const Args& args, NoTable /*table*/, const Team& team) : args_(args) {
    if (team.first() == kDown) prefetch_b(args);
    if (LOWRANK_RARELY(args.batched)) {
      const int64_t number = args.first_z + blockIdx.z;
      place = place_of(args, number);
      first_partial = number * args.vectors;
      x_offset = place.offset(args.problem.x, 0);
      y_offset = place.offset(args.problem.y, 0);
    }
  }

  LOWRANK_DEVICE Source source(const Args& args, Phase phase) const {
    return LOWRANK_RARELY(args.batched) ? source_at<T>(args, phase, place)
                                        : args.phase[phase].source;
  }

  template <class Visit>
  LOWRANK_DEVICE void for_each_turn(const Team& /*team*/, Phase /*phase*/, Visit visit) const {
    if constexpr (kVectors == 1) return visit(Vectors{static_cast<int>(blockIdx.y)});
    const int first = static_cast<int>(blockIdx.y) * args_.group;
    visit(Vectors{first, min(int{args_.group}, args_.vectors - first)});
  }

  LOWRANK_DEVICE Sum<T> scale(int /*vector*/) const {
    if (LOWRANK_RARELY(args_.has_extra[kUp])) return scale_of<T>(args_.problem, 0);
    return static_cast<Sum<T>>(args_.scale);
  }

 private:
  const Args& args_;
};

}  // namespace lowrank
