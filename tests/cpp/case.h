// A problem with random layouts, types and epilogue, and its float64 reference.
#pragma once

#include <functional>
#include <optional>

#include "device_matrix.h"
#include "draw.h"
#include "lowrank/dispatch/plan.h"
#include "nonlinearity_reference.h"
#include "quantized_matrix.h"

namespace lowrank::testing {

enum class Pairs : uint8_t { kNone, kStack, kList };

struct Sizes {
  int n;  // Of the first slice, if there are slices.
  int k;
  int m;
  int vectors = 1;
  int batch = 1;
  Pairs pairs = Pairs::kNone;
  int slices = 0;
  bool weight = false;  // Its rows and those of x are then aligned.
  bool half = false;    // The vectors are in half precision.
  bool drops = false;
  bool aligned = false;  // The factors and x are contiguous rows, and lower ranks multiples of 8.
  bool aligned_result = false;  // So are y and `add`, and all slices' widths.
  int count = 0;                // Of the pairs. With 0 it is drawn.
  bool quantized = false;       // The weight is. It is aligned if m is a multiple of 32.
  bool summed = false;          // The slices are.
  bool nonlinear = false;
  bool in_gemm = false;  // There is no `add`, and T is saved, as a base GEMM needs it.
  bool column_major_weight = false;
};

// What a dropout multiplies that element of x by.
double dropout_factor(const Dropout& dropout, int64_t seed, int64_t element);

class Case {
 public:
  Case(Draw& draw, const Sizes& sizes);

  Shape shape() const { return shape_of(problem_); }

  // With NaN in the outputs, the workspace and shared memory. Returns the bytes of the result.
  // A cooperative run is an eager one, and has guard bands around its workspace. The other has
  // none, so that memcheck sees the workspace's ends.
  std::vector<char> run(const AnyPlan& plan, const Device& device, Schedule schedule);
  using Launch = std::function<void(const Problem&, const Context&)>;
  std::vector<char> run(const Launch& launch, int64_t workspace_bytes, const Device& device,
                        Schedule schedule);

  // The plan that multiplied by B decides how much rounding is allowed.
  void verify(const AnyPlan& plan) const;

 private:
  // One pair of a list, or the matrices of a batch or a stack.
  struct Factors {
    DeviceMatrix a;
    DeviceMatrix b;
    int rows;
    int rank;
  };

  // One element of the result.
  struct Sum {
    double value = 0;
    double size = 0;       // Of all products: what the sums' rounding is relative to.
    double last_size = 0;  // Of the last phase's: what half-precision rounding is relative to.

    void take(double term, double term_size) {
      value += term;
      size += std::abs(term_size);
      last_size += std::abs(term);
    }
  };

  Arrangement arrangement();
  Arrangement result_arrangement();
  DeviceMatrix filled(DType type, int64_t batch, int64_t rows, int64_t cols,
                      std::optional<Arrangement> how = std::nullopt);
  void draw_factors(int count);
  void draw_index(int count);
  void draw_true_ranks(int count);
  void draw_terms();
  void renew_outputs();
  void verify_vector(int problem, int vector, double unit) const;
  double unit_of(const AnyPlan& plan) const;
  void project(int problem, int vector, int64_t pair, size_t entry, int top, int first_rank,
               double unit, std::vector<Sum>& sums) const;

  Draw& draw_;
  Sizes sizes_;
  bool tidy_;
  bool saves_ = false;
  DType factor_type_;
  DType type_;
  Arrangement y_layout_;
  Problem problem_;
  std::vector<Factors> factors_;
  DeviceMatrix x_, y_, weight_, add_, bias_, scales_, middle_, diagonal_, saved_;
  std::vector<Pair> list_;
  std::vector<Slice> slices_;
  std::vector<int64_t> index_;
  std::vector<int32_t> ranks_;  // By slice, and then by pair.
  std::optional<QuantizedMatrix> codes_;
  std::optional<RandomNonlinearity> nonlinearity_;
  std::shared_ptr<void> ranks_memory_;
  std::shared_ptr<void> index_memory_;
  std::shared_ptr<void> seed_memory_;
};

}  // namespace lowrank::testing
