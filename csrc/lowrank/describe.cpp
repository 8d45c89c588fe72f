#include "lowrank/describe.h"

#include <sstream>

namespace lowrank {
namespace {

const char* name_of(const Layout& layout) {
  if (!layout.contiguous) return "strided";
  if (layout.depth_major) return layout.aligned ? "column-major" : "column-major, unaligned";
  return layout.aligned ? "row-major" : "row-major, unaligned";
}

const char* name_of(Barrier barrier) {
  switch (barrier) {
    case Barrier::kKernel:
      return "chained (two launches)";
    case Barrier::kGrid:
      return "fused (one cooperative launch)";
    default:
      return "local (one launch, no grid barrier)";
  }
}

}  // namespace

const char* name_of(Family family) {
  constexpr std::array kNames{"aten", "warp-shuffle", "tensor-core", "register-tile", "small-batch"};
  return kNames.at(static_cast<size_t>(family));
}

std::string describe(const Shape& shape, const Plan& plan, const Launches& launches) {
  std::ostringstream text;
  text << "kernel: " << name_of(plan.family) << "\nproblem: n=" << shape.n << " k=" << shape.k
       << " m=" << shape.m << " vectors=" << shape.vectors << " batch=" << shape.batch;
  if (plan.family == Family::kLibrary) {
    text << "\nreason: " << plan.reason;
    return text.str();
  }
  text << "\nschedule: " << name_of(launches.launch[0].barrier);
  if (plan.family == Family::kSmallBatch) {
    text << "\npacking: " << plan.packing.problems << " problems a block";
  } else {
    for (const Phase phase : {kDown, kUp}) {
      const Tiling& tiling = plan.tiling[phase];
      text << (phase == kDown ? "\nB v: " : "\nA (B v): ") << tiling.row_tiles << " x "
           << tiling.splits.value << " tiles of " << tiling.tile_rows << " x " << tiling.segment
           << ", " << name_of(shape.factor[phase]);
    }
    if (plan.cluster > 0) text << "\ncluster: " << plan.cluster;
  }
  for (int i = 0; i < launches.count; ++i) {
    const Launch& launch = launches.launch[i];
    text << "\nlaunch: " << plan.grid_z * plan.grid_y * launch.grid_x << " blocks of "
         << launch.threads << " threads, " << launch.shared_bytes << " bytes of shared memory";
  }
  text << "\nscratch: " << plan.scratch_bytes << " bytes";
  return text.str();
}

}  // namespace lowrank
