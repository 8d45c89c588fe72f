// Where and how kernels are launched.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "lowrank/core/device.h"

struct CUstream_st;

namespace lowrank {

// How the two phases are launched, where a family has the choice. It never changes the arithmetic.
enum class Schedule : uint8_t {
  kCooperative,  // One launch, with a grid barrier between the phases. Users call it "fused".
  kPdl,          // A launch for each, the second starting early. Users call it "chained".
};

struct Context {
  Device device;
  Schedule schedule = Schedule::kPdl;
  CUstream_st* stream = nullptr;
  void* workspace = nullptr;  // As much device memory as the route asks for, with any contents.
  // The call is not being captured into a graph. A product of one launch is then launched as a
  // dependent, which hides the gap between launches. In a graph that costs 0.2 us.
  bool eager = false;
};

// A launch asked for more SMs at once than its context has, and did not run.
struct __attribute__((visibility("default"))) LaunchRefused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace lowrank
