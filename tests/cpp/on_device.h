#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "lowrank/api.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::testing {

// How many random cases a test draws.
inline int case_count() {
  const char* wanted = std::getenv("LOWRANK_TEST_CASES");
  return wanted != nullptr ? std::stoi(wanted) : 60;
}

// The fixture of a test that launches kernels: on a GPU, or in the emulator.
class OnDevice : public ::testing::Test {
 protected:
  void SetUp() override try { device_ = device_facts(0); } catch (const CudaError& error) {
    if (error.code() != cudaErrorNoDevice && error.code() != cudaErrorInsufficientDriver) throw;
    GTEST_SKIP() << "no GPU; lowrank_emulated_test runs the same cases on the CPU";
  }

  Device device_;
};

}  // namespace lowrank::testing
