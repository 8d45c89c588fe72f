#include "lowrank/launch.h"

#include <algorithm>

#include "lowrank/kernels/args.h"
#include "lowrank/kernels/registry.h"

namespace lowrank {
namespace {

constexpr int64_t kMaxGridZ = 65535;

template <DType kType, bool kIndexed>
const Kernel& instance(const Shape& shape, const Plan& plan, const Launch& launch,
                       const Args& args) {
  const Kernel* special =
      args.batched || args.keeps ? nullptr : special_instance<kType, kIndexed>(plan, launch);
  return special != nullptr ? *special : general_instance<kType, kIndexed>(shape, plan);
}

// By DType, and then by whether there is an index.
template <DType kType>
constexpr std::array kByIndex{instance<kType, false>, instance<kType, true>};
constexpr std::array kInstances{kByIndex<DType::kFloat32>, kByIndex<DType::kBFloat16>,
                                kByIndex<DType::kFloat16>, kByIndex<DType::kFloat64>};

// Raises a kernel's limits on shared memory and on clusters, once for each device.
cudaError_t prepare(const Kernel& kernel, const Device& device) {
  int ordinal = 0;
  cudaError_t error = cudaGetDevice(&ordinal);
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if (error != cudaSuccess || (kernel.prepared.load(std::memory_order_acquire) & bit) != 0) {
    return error;
  }
  error = cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_per_block);
  if (error == cudaSuccess && device.has_clusters()) {
    error =
        cudaFuncSetAttribute(kernel.function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  }
  if (error == cudaSuccess) kernel.prepared.fetch_or(bit, std::memory_order_release);
  return error;
}

cudaLaunchAttribute cluster_attribute(unsigned blocks) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {blocks, 1, 1};
  return attribute;
}

// A block that takes all the shared memory has an SM to itself. A size that the device refuses
// counts as none.
void count_clusters(Device& device) {
  const Kernel& kernel = guard_kernel_entry();
  const bool prepared = prepare(kernel, device) == cudaSuccess;
  for (int size_log2 = 0; prepared && size_log2 <= kMaxClusterLog2; ++size_log2) {
    cudaLaunchAttribute attribute = cluster_attribute(1U << size_log2);
    const cudaLaunchConfig_t config{dim3(1U << size_log2),
                                    dim3(kThreads),
                                    static_cast<size_t>(device.shared_per_block),
                                    nullptr,
                                    &attribute,
                                    1};
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, kernel.function, &config) != cudaSuccess) break;
    device.clusters[size_log2] = count;
  }
  cudaGetLastError();
}

// `extra` is the kernel's second parameter, if it has one.
cudaError_t launch_grid(const Kernel& kernel, const Plan& plan, const Launch& launch, Args& args,
                        void* extra, const Target& target) {
  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (launch.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (launch.cluster > 1) attributes[count++] = cluster_attribute(launch.cluster);
  args.first = launch.first;
  args.last = launch.last;
  std::array<void*, 2> parameters{&args, extra};
  cudaError_t error = prepare(kernel, target.device);
  for (args.first_z = 0; args.first_z < plan.grid_z && error == cudaSuccess;
       args.first_z += kMaxGridZ) {
    const dim3 grid(launch.grid_x, plan.grid_y, std::min(kMaxGridZ, plan.grid_z - args.first_z));
    const cudaLaunchConfig_t config{grid,
                                    dim3(launch.threads, launch.teams),
                                    static_cast<size_t>(plan.shared_bytes),
                                    target.stream,
                                    attributes.data(),
                                    count};
    error = cudaLaunchKernelExC(&config, kernel.function, parameters.data());
  }
  if (error != cudaSuccess) cudaGetLastError();  // The caller has it now.
  return error;
}

cudaError_t launch_phases(const Shape& shape, const Plan& plan, Args& args, PairTable& table,
                          const Target& target, Schedule schedule) {
  const auto kernel_for = kInstances[static_cast<size_t>(shape.factor_type)][shape.indexed ? 1 : 0];
  const Launches launches = launches_of(shape, plan, target.device, schedule);
  cudaError_t error = cudaSuccess;
  for (int i = 0; i < launches.count && error == cudaSuccess; ++i) {
    const Launch& launch = launches.launch[i];
    error = launch_grid(kernel_for(shape, plan, launch, args), plan, launch, args, &table, target);
  }
  if (error != cudaSuccess && launches.launch[0].cooperative) {
    return launch_phases(shape, plan, args, table, target, Schedule::kChained);
  }
  return error;
}

}  // namespace

cudaError_t query_device(Device& device) {
  int ordinal = 0;
  int cooperative = 0;
  cudaError_t error = cudaGetDevice(&ordinal);
  const auto get = [&](cudaDeviceAttr attribute, int& value) {
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, attribute, ordinal);
  };
  get(cudaDevAttrMultiProcessorCount, device.sms);
  get(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.shared_per_sm);
  get(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.shared_per_block);
  get(cudaDevAttrCooperativeLaunch, cooperative);
  cudaFuncAttributes attributes{};
  if (error == cudaSuccess)
    error = cudaFuncGetAttributes(&attributes, guard_kernel_entry().function);
  if (error != cudaSuccess) cudaGetLastError();
  device.cooperative = cooperative != 0;
  device.target = attributes.ptxVersion;
  if (error == cudaSuccess && device.has_clusters()) count_clusters(device);
  return error;
}

cudaError_t launch(const Problem& problem, const Shape& shape, const Plan& plan,
                   const Target& target) {
  Args args = make_args(problem, shape, plan, target.scratch);
  // Filling a table takes as long as all else here, so a problem without a list shares one.
  static PairTable no_table;
  if (problem.list.empty())
    return launch_phases(shape, plan, args, no_table, target, target.schedule);
  cudaError_t error = cudaSuccess;
  PairTable table;
  for (; args.first_pair < args.index.pairs && error == cudaSuccess;
       args.first_pair += kPairsPerLaunch) {
    args.listed_pairs = std::min(kPairsPerLaunch, args.index.pairs - args.first_pair);
    std::copy_n(problem.list.begin() + args.first_pair, args.listed_pairs, table.begin());
    error = launch_phases(shape, plan, args, table, target, target.schedule);
  }
  return error;
}

cudaError_t launch_guard(const Problem& problem, const Matrix& narrow, const Target& target) {
  Plan plan;
  plan.grid_z = problem.batch[0] * problem.batch[1];
  const auto blocks = static_cast<int>(ceil_div<int64_t>(problem.vectors, kWarps));
  plan.shared_bytes = kWarps;
  const Launch launch{blocks, kThreads, kDown, kDown};
  Args args = make_args(problem, Shape{}, plan, nullptr);
  Matrix parameter = narrow;
  return launch_grid(guard_kernel_entry(), plan, launch, args, &parameter, target);
}

}  // namespace lowrank
