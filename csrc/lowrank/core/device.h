// What a planner may know of a GPU.
#pragma once

#include <array>
#include <cstdint>

namespace lowrank {

inline constexpr int kWarpSize = 32;
// A chunk is what one thread's widest load moves, and the unit of every alignment here.
inline constexpr int kChunkBytes = 16;
inline constexpr int kWordBytes = 4;
inline constexpr int kCacheLineBytes = 128;
// A cluster starts only when one group of about 16 SMs has room for all of its blocks. Hopper
// allows 16 blocks, but then another stream's kernel that holds a few SMs of each group keeps it
// waiting.
inline constexpr int kMaxClusterLog2 = 3;
inline constexpr int64_t kMaxGridYZ = 65535;

struct Device {
  int sms = 0;
  int shared_per_sm = 0;
  int shared_per_block = 0;
  int arch = 0;  // What the kernels were compiled for, such as 90. The GPU may be newer.
  int gigabytes_per_second = 0;  // The memory's peak.
  bool cooperative = false;
  // How many clusters of 1, 2, 4... blocks fit at one block an SM. None before sm_90.
  std::array<int, kMaxClusterLog2 + 1> clusters{};

  bool sm90a = true;  // Whether code for sm_90 was compiled with that GPU's own instructions.
  bool has_carveout = true;  // Whether the driver knows that attribute of a launch: from CUDA 12.5.

  bool operator==(const Device&) const = default;

  bool has_kernels() const { return arch >= 75; }
  bool has_tensor_cores() const { return arch >= 80; }
  bool has_clusters() const { return arch >= 90; }
  bool has_wgmma() const { return arch == 90 && sm90a; }
  bool has_dependent_launch() const { return arch >= 90; }

  // The SMs that clusters of this size can fill.
  int usable_sms(int cluster_log2) const {
    return cluster_log2 == 0 ? sms : clusters[cluster_log2] << cluster_log2;
  }

  // As far as shared memory decides it.
  int blocks_per_sm(int shared_bytes) const {
    constexpr int kReservedBytes = 1024;  // The driver's share of each block.
    return shared_per_sm / (shared_bytes + kReservedBytes);
  }

  double microseconds_to_move(double bytes) const { return bytes / (1e3 * gigabytes_per_second); }
};

}  // namespace lowrank
