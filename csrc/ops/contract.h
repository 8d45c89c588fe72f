#pragma once

#include "ops/call.h"

namespace lowrank::op {

// Whether a float32 product is quick enough. With many rows it is far slower than the tensor cores.
bool has_few_rows(const c10::SymInt& rows);

// The sum over the rows of `vectors` (..., n) times `ranks` (..., k): (n, k), or (k, n) if `flip`.
// It is as exact as `ranks`' type allows, and uses the tensor cores for half-precision vectors.
// With `for_half` it may be rounded to the vectors' type, and need only be as exact as that.
Tensor contract(const Tensor& vectors, const Tensor& ranks, bool flip, bool for_half = false);

// The same for float32 ranks, always on the tensor cores, and so without a copy of the vectors.
Tensor contract_by_limbs(const Tensor& vectors, const Tensor& ranks, bool flip);

// The same for ranks of the vectors' half-precision type, with a float32 result.
Tensor contract_to_float(const Tensor& vectors, const Tensor& ranks, bool flip);

// The uninitialized result of the op lowrank::contract_to_float16, which is contract() with
// `for_half` for float16 vectors and float32 ranks of one batch shape.
Tensor empty_contraction(const Tensor& vectors, const Tensor& ranks, bool flip);

}  // namespace lowrank::op
