#include "lowrank/describe.h"

#include <sstream>

namespace lowrank {
namespace {

const char* name_of(const Layout& layout) {
  if (!layout.contiguous) return "strided";
  if (layout.depth_major) return layout.aligned ? "column-major" : "column-major, unaligned";
  return layout.aligned ? "row-major" : "row-major, unaligned";
}

const char* name_of(const Launches& launches) {
  if (launches.count == 2) return "chained (two launches)";
  return launches.launch[0].cooperative ? "fused (one cooperative launch)" : "one plain launch";
}

}  // namespace

const char* name_of(Family family) {
  constexpr std::array kNames{"aten",        "warp-shuffle", "register-tile",
                              "tensor-core", "small-batch",  "generic"};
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
  text << "\nschedule: " << name_of(launches);
  if (plan.family == Family::kSmallBatch) {
    text << "\npacking: " << plan.packing.problems << " problems a block";
  } else {
    for (const Phase phase : {kDown, kUp}) {
      const Tiling& tiling = plan.tiling[phase];
      text << (phase == kDown ? "\nB v: " : "\nA (B v): ") << tiling.row_tiles << " x "
           << (1 << tiling.splits_log2) << " tiles of " << tiling.tile_rows << " x "
           << tiling.segment << ", " << name_of(shape.factor[phase]);
      if (plan.standalone && phase == kDown) text << ", in every cluster";
    }
  }
  for (int i = 0; i < launches.count; ++i) {
    const Launch& launch = launches.launch[i];
    text << "\nlaunch: " << plan.grid_z * plan.grid_y * launch.grid_x << " blocks of "
         << launch.threads * launch.teams << " threads, " << plan.shared_bytes
         << " bytes of shared memory";
    if (launch.cluster > 1) text << ", in clusters of " << launch.cluster;
  }
  text << "\nscratch: " << plan.scratch_bytes << " bytes";
  return text.str();
}

}  // namespace lowrank
