// All that liblowrank_kernels.so offers. It knows nothing of torch.
//
// A caller asks route() what to do for a problem, and then does it: the launches below for the
// steps that are ours, and its own BLAS for the others. Nothing here synchronizes, allocates device
// memory or keeps device state. A launch throws LaunchRefused before it has written any result, and
// std::runtime_error for any other failure.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lowrank/core/backward_problem.h"
#include "lowrank/core/context.h"
#include "lowrank/core/problem.h"

#define LOWRANK_API __attribute__((visibility("default")))

namespace lowrank {

// The facts of a whole GPU, whatever context the caller is in. It throws, with the cure, if this
// build has no code that the GPU could run.
LOWRANK_API Device device_facts(int ordinal);

// Whether this is the tests' build of the library, which runs the kernels on the host's memory.
LOWRANK_API bool is_emulated();

// How the base layer's product is computed.
enum class Base : uint8_t {
  kNone,
  kInKernel,  // The adapter's kernel does both.
  kGemm,      // launch_base_gemm(), which also does the up projection. The adapter's step is B x.
  kCublasFirst,  // Into a new array, which then is the adapter's `add`.
  kCublasLast,   // It adds to the adapter's result.
  kKernelFirst,  // launch_base_layer(), with the bias and `add`. It too gives the adapter's `add`.
  kDequantized,  // The whole call has another route, with a dense copy of the 4-bit weight.
};

// How the low-rank product is computed.
enum class Adapter : uint8_t {
  kKernel,         // launch_adapter().
  kCublas,         // Two products.
  kGuardedCublas,  // The same with B x in float32, since it may be out of float16's range.
  kRounded,        // The whole call has another route, with contiguous factors of x's type.
  kJoined,         // Likewise, with one pair of factors in place of summed slices.
  kSlices,         // Each slice is a call with a route of its own.
  kAten,           // PyTorch's own expression, which takes anything.
};

struct Plans;

// The steps of a call, in the order of the fields.
struct Route {
  bool masks_x = false;    // The dropout is applied to a copy of x.
  bool pads_rank = false;  // The factors are copied, with a rank that is a multiple of 8.
  Adapter adapter = Adapter::kAten;
  Base base = Base::kNone;
  int64_t adapter_workspace_bytes = 0;
  int64_t base_workspace_bytes = 0;
  std::shared_ptr<const Plans> plans;

  bool has_base_first() const { return base == Base::kCublasFirst || base == Base::kKernelFirst; }

  // Whether one family of kernels computes the problem as it was given.
  bool is_one_step() const {
    return adapter == Adapter::kKernel && !masks_x && base <= Base::kInKernel;
  }
};

// It depends only on the problem's shape and on the device, and each thread remembers it.
LOWRANK_API Route route(const Problem& problem, const Device& device);

// One "key: value" line for each decision. The first names the kernel.
LOWRANK_API std::string describe(const Route& route, const Context& context);

// The problem is what the steps before have left.
LOWRANK_API void launch_adapter(const Problem& problem, const Route& route, const Context& context);
// The problem is the whole call, and its `saved` holds B x.
LOWRANK_API void launch_base_gemm(const Problem& problem, const Route& route,
                                  const Context& context);
// The problem is the whole call, of which this leaves out the adapter.
LOWRANK_API void launch_base_layer(const Problem& problem, const Route& route,
                                   const Context& context);

struct BackwardPlans;

struct BackwardRoute {
  bool by_kernels = false;  // Or else the gradients are products, each with a route of its own.
  bool copies_dy = false;   // To contiguous rows.
  bool copies_x = false;
  Base base = Base::kNone;  // dx gets dy W by kGemm, within launch_backward(), or kCublasLast.
  int64_t workspace_bytes = 0;
  std::shared_ptr<const BackwardPlans> plans;
};

LOWRANK_API BackwardRoute route(const BackwardProblem& problem, const Device& device);
LOWRANK_API void launch_backward(const BackwardProblem& problem, const BackwardRoute& route,
                                 const Context& context);

// Makes the SortedEntries of a short index in one launch, where a radix sort takes several.
namespace sort_index {

// Each pair's block reads all entries.
constexpr bool is_short(int64_t entries, int64_t pairs) {
  return entries <= 1 << 16 && entries * pairs <= 1 << 22;
}

// The index repeats no entry. `starts` gets two more elements than there are pairs.
LOWRANK_API void launch(const Index& index, int64_t entries, int64_t* order, int64_t* starts,
                        const Context& context);

}  // namespace sort_index

// The squared norm of each row of weight + scale * A B, which DoRA divides by, in one pass over a
// half-precision weight.
namespace row_norms {

// How many parts of each norm launch() leaves. Empty unless the kernel can compute the problem.
LOWRANK_API std::optional<int64_t> parts_for(const Problem& problem, const Device& device);
// `parts` is contiguous: (parts, n).
LOWRANK_API void launch(const Problem& problem, float* parts, const Context& context);

}  // namespace row_norms

// Writes out the mask of core/dropout_mask.h. `mask` is contiguous, and starts on a chunk.
namespace dropout_mask {

LOWRANK_API void launch(const Dropout& dropout, bool* mask, int64_t elements,
                        const Context& context);

}  // namespace dropout_mask

// Writes out a 4-bit weight. `dense` is contiguous, and starts on a chunk.
namespace dequantize {

LOWRANK_API void launch(const void* codes, const Quantization& quantization, int64_t elements,
                        void* dense, DType type, const Context& context);

}  // namespace dequantize

// A problem's nonlinearity by itself, between two products by cuBLAS.
namespace nonlinearity {

// `sums` is B X in float32, and `result` has its contiguous (vectors, k) layout. They may be one.
LOWRANK_API void launch(const Problem& problem, const float* sums, void* result, DType type,
                        const Context& context);

}  // namespace nonlinearity

// Copies matrices into half-precision ones with aligned rows. It is one launch at the memory's
// speed for many of them, where ATen fills each, and then copies it element by element.
namespace pad {

inline constexpr int kCopiesPerLaunch = 32;

struct Copy {
  Matrix from;
  int rows = 0;
  int cols = 0;
  void* to = nullptr;  // Zeros fill what `from` lacks.
  int to_rows = 0;
  int to_cols = 0;   // Whole chunks.
  int matrices = 1;  // Those of a stack step by batch_stride[1].
  int to_pitch = 0;  // From one row of `to` to the next, if that is more than to_cols.
  float scale = 1;   // It multiplies the elements, which then are not float16.
};

// All have one type, and none is empty. float32 is rounded to bfloat16.
LOWRANK_API void launch(std::span<const Copy> copies, const Context& context);

}  // namespace pad

// Two short kernels around cuBLAS, which keep float16's narrow range from touching T = B X:
//
//   cuBLAS   T = B X, in float32
//   narrow   N = scale * diag(middle) T in float16, with a note of what each vector lost
//   cuBLAS   Y = A N + the terms
//   mend     Y += A (what N lost), where that could show
namespace fp16_fixup {

// The floats of `lost` that one problem needs.
constexpr int64_t notes_for(int64_t vectors) { return 2 * vectors; }

// These go with a problem whose `saved` is T. N has T's strides, and the ranks of a vector are
// adjacent.
struct Operands {
  void* narrow = nullptr;
  Matrix x;  // If it is there, what B X loses to rounding anyway is not mended.
  float* lost = nullptr;
};

// It first multiplies `saved` by `middle`, or applies a nonlinearity that has no norm.
LOWRANK_API void launch_narrow(const Problem& problem, const Operands& operands,
                               const Context& context);
LOWRANK_API void launch_mend(const Problem& problem, const Operands& operands,
                             const Context& context);

}  // namespace fp16_fixup

// Two short kernels around cuBLAS, for the sum over the rows of float16 vectors (rows, n) times
// float32 ranks (rows, k). The result is (n, k), or (k, n) if `flips`.
//
//   fit       each rank is brought to the top of float16's range, and its excess is noted
//   cuBLAS    the sums, in float32
//   restore   each sum is multiplied by its rank's excess, and rounded to float16
namespace fp16_fit {

// None is 0. All arrays but `ranks` are contiguous, and start on a chunk.
struct Sizes {
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool flips = false;
};

LOWRANK_API void launch_fit(const Sizes& sizes, const Matrix& ranks, void* fitted, float* excess,
                            const Context& context);
LOWRANK_API void launch_restore(const Sizes& sizes, const float* sums, const float* excess,
                                void* result, const Context& context);

}  // namespace fp16_fit

}  // namespace lowrank
