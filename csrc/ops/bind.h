// From tensors to the core's Problem.
#pragma once

#include "lowrank/core/problem.h"
#include "ops/call.h"

namespace lowrank::op {

struct BoundProblem {
  Problem problem;
  std::vector<Pair> list;             // What problem.list points to.
  c10::SmallVector<Slice, 3> slices;  // Likewise.
};

DType type_of(const Tensor& tensor);

// Of a matrix or a stack, which may be undefined.
Matrix view_of(const Tensor& tensor);

// Of a tensor with at most one dimension, which may be undefined.
Matrix column_of(const Tensor& tensor);

Dropout dropout_of(const Call& call);

// False if the batch dimensions are too many to walk by two strides, or the slices too many. An
// index, a weight and slices allow no batch, so then one stride must lead from row to row.
bool bind(const Call& call, const Result& result, BoundProblem& bound);

}  // namespace lowrank::op
