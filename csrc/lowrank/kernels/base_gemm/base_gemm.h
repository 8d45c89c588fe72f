// A base layer's GEMM with an adapter's up projection inside it, for thousands of rows on sm_90:
//
//   Y = X W^T + scale * T A^T + bias
//
// A short launch packs T, A and the bias into two narrow bfloat16 matrices. Their product is then
// one more step of the GEMM's mainloop, which saves reading and writing Y a second time.
#pragma once

#include <optional>

#include "lowrank/core/shape.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::base_gemm {

// Unlike in Problem, each vector is a row of its Matrix.
struct Operands {
  int64_t vectors = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  Matrix x;
  Matrix weight;  // Row- or column-major.
  Matrix t;
  Matrix a;
  Matrix bias;
  double scale = 1;
  void* y = nullptr;  // Contiguous.
};

struct Plan {
  int clusters = 0;
  int packed_cols = 0;
  int64_t workspace_bytes = 0;
};

// Empty unless the kernel can compute it, and is expected to beat cuBLAS and a pass over Y.
std::optional<Plan> plan(const Shape& shape, const Device& device);
void launch(const Operands& operands, const Plan& plan, const Context& context);
std::string describe(const Plan& plan);

}  // namespace lowrank::base_gemm
