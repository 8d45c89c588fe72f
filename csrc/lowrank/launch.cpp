#include "lowrank/launch.h"

#include <algorithm>

#include "lowrank/kernels/args.h"
#include "lowrank/kernels/registry.h"

namespace lowrank {
namespace {

constexpr int64_t kMaxGridZ = 65535;
constexpr int kPortableCluster = 8;
constexpr int kLargestCluster = 16;

// Raises a kernel's limits, once for each device.
cudaError_t prepare(const Kernel& kernel, const Device& device) {
  int ordinal = 0;
  cudaError_t error = cudaGetDevice(&ordinal);
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if (error != cudaSuccess || (kernel.prepared.load(std::memory_order_acquire) & bit) != 0) {
    return error;
  }
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    if (error == cudaSuccess) error = cudaFuncSetAttribute(kernel.function, attribute, value);
  };
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_per_block);
  if (kernel.staged) {
    set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  }
  if (device.max_cluster > kPortableCluster) set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  if (error == cudaSuccess) kernel.prepared.fetch_or(bit, std::memory_order_release);
  return error;
}

// `extra` is the kernel's second parameter, if it has one.
cudaError_t launch_grid(const Kernel& kernel, Args& args, void* extra, const Target& target) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (target.device.has_dependent_launch()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (args.launch.barrier == Barrier::kGrid) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (args.launch.barrier == Barrier::kCluster) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(args.plan.cluster), 1, 1};
  }
  std::array<void*, 2> parameters{&args, extra};
  cudaError_t error = prepare(kernel, target.device);
  for (args.first_z = 0; args.first_z < args.plan.grid_z && error == cudaSuccess;
       args.first_z += kMaxGridZ) {
    const dim3 grid(args.launch.grid_x, args.plan.grid_y,
                    std::min(kMaxGridZ, args.plan.grid_z - args.first_z));
    const cudaLaunchConfig_t config{grid,
                                    dim3(args.launch.threads),
                                    static_cast<size_t>(args.launch.shared_bytes),
                                    target.stream,
                                    attributes.data(),
                                    count};
    error = cudaLaunchKernelExC(&config, kernel.function, parameters.data());
  }
  if (error != cudaSuccess) cudaGetLastError();  // The caller has it now.
  return error;
}

cudaError_t launch_phases(const Shape& shape, Args& args, PairTable& table, const Target& target,
                          Schedule schedule) {
  const Kernel& kernel = kernel_for(shape, args.plan);
  const Launches launches = launches_of(shape, args.plan, target.device, schedule);
  cudaError_t error = cudaSuccess;
  for (int i = 0; i < launches.count && error == cudaSuccess; ++i) {
    args.launch = launches.launch[i];
    error = launch_grid(kernel, args, &table, target);
  }
  if (error != cudaSuccess && args.launch.barrier == Barrier::kGrid) {
    return launch_phases(shape, args, table, target, Schedule::kChained);
  }
  return error;
}

}  // namespace

cudaError_t query_device(Device& device) {
  int ordinal = 0;
  int cooperative = 0;
  int major = 0;
  cudaError_t error = cudaGetDevice(&ordinal);
  const auto get = [&](cudaDeviceAttr attribute, int& value) {
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, attribute, ordinal);
  };
  get(cudaDevAttrMultiProcessorCount, device.sms);
  get(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.shared_per_sm);
  get(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.shared_per_block);
  get(cudaDevAttrCooperativeLaunch, cooperative);
  get(cudaDevAttrComputeCapabilityMajor, major);
  cudaFuncAttributes attributes{};
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, guard_kernel_entry().function);
  if (error != cudaSuccess) cudaGetLastError();
  device.cooperative = cooperative != 0;
  device.target = attributes.ptxVersion;
  // Only the data-centre parts go beyond the portable size.
  const bool large_clusters = major == 9 || major == 10;
  device.max_cluster = device.target < 90 ? 1 : large_clusters ? kLargestCluster : kPortableCluster;
  return error;
}

cudaError_t launch(const Problem& problem, const Shape& shape, const Plan& plan,
                   const Target& target) {
  Args args = make_args(problem, plan, target.scratch);
  // Filling a table takes as long as all else here, so a problem without a list shares one.
  static PairTable no_table;
  if (problem.list.empty()) return launch_phases(shape, args, no_table, target, target.schedule);
  cudaError_t error = cudaSuccess;
  PairTable table;
  for (; table.first < problem.index.pairs && error == cudaSuccess; table.first += kPairsPerLaunch) {
    table.count = static_cast<int>(std::min<int64_t>(kPairsPerLaunch, problem.index.pairs - table.first));
    std::copy_n(problem.list.begin() + table.first, table.count, table.pair.begin());
    error = launch_phases(shape, args, table, target, target.schedule);
  }
  return error;
}

cudaError_t launch_guard(const Problem& problem, const Matrix& narrow, const Target& target) {
  constexpr int kVectorsPerBlock = kThreads / kWarpSize;
  Args args = make_args(problem, Plan{}, nullptr);
  args.plan.grid_z = problem.batch[0] * problem.batch[1];
  args.launch.grid_x = static_cast<int>(ceil_div<int64_t>(problem.vectors, kVectorsPerBlock));
  args.launch.shared_bytes = kVectorsPerBlock;
  Matrix parameter = narrow;
  return launch_grid(guard_kernel_entry(), args, &parameter, target);
}

}  // namespace lowrank
