#pragma once

#include <gtest/gtest.h>

#include "lowrank/runtime/query.h"

namespace lowrank::testing {

// The fixture of a test that launches kernels: on a GPU, or in the emulator.
class OnDevice : public ::testing::Test {
 protected:
  void SetUp() override try { device_ = query_device(0); } catch (const CudaError& error) {
    if (error.code() != cudaErrorNoDevice && error.code() != cudaErrorInsufficientDriver) throw;
    GTEST_SKIP() << "no GPU; lowrank_emulated_test runs the same cases on the CPU";
  }

  Device device_;
};

}  // namespace lowrank::testing
