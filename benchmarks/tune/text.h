// Problems, configs and devices as the numbers on a line of timings.
#pragma once

#include <algorithm>
#include <iostream>

#include "lowrank/dispatch/plan.h"
#include "lowrank/kernels/gemv/candidates.h"

namespace lowrank::tune {

struct Spec {
  int64_t n = 0, k = 0, m = 0, vectors = 0;
  int factor_type = 0, vector_type = 0;  // As DType counts them.
  // Its lowest bits make B, A and X column-major. The next ask for a 4-bit weight with nested
  // scales, a nonlinearity, and a norm in that.
  int layout = 0;
  int pairs = 0;   // That an index chooses among.
  int repeat = 1;  // The vectors that share an entry of the index.
  bool weight = false;
  bool add = false;
  int slices = 0;  // Of equal widths, and each of rank k.

  // Lays the operands out from `base`, and moves it past them.
  Problem place(char*& base, const void* index) const {
    thread_local std::array<Slice, kMaxSlices> all;
    const auto matrix = [&](int64_t rows, int64_t cols, int type, bool column_major, int count) {
      const Matrix result{base,
                          column_major ? 1 : cols,
                          column_major ? rows : 1,
                          {0, count > 0 ? rows * cols : 0},
                          static_cast<DType>(type)};
      base += round_up<int64_t>(rows * cols * std::max(1, count) * size_of(result.type), 512);
      return result;
    };
    Problem problem{n, k, m, vectors};
    const int64_t width = n / std::max(1, slices);
    for (Slice& slice : std::span(all).first(std::max(1, slices))) {
      problem.factor = {matrix(k, m, factor_type, (layout & 1) != 0, pairs),
                        matrix(width, k, factor_type, (layout & 2) != 0, pairs)};
      const auto& [b, a] = problem.factor;
      slice = {{{{{b.data, m, 1}, {a.data, k, 1}}}, 1, k},
               {b.batch_stride[1], a.batch_stride[1]},
               width};
    }
    problem.slices = std::span(all).first(slices);
    problem.x = matrix(m, vectors, vector_type, (layout & 4) != 0, 0);
    problem.y = matrix(n, vectors, vector_type, (layout & 4) != 0, 0);
    if (add) problem.add = matrix(n, vectors, vector_type, (layout & 4) != 0, 0);
    const auto floats = [&](int64_t count) {
      return static_cast<const float*>(matrix(count, 1, 0, false, 0).data);
    };
    if (weight && (layout & 8) != 0) {
      problem.weight = {matrix(n, m / 4, vector_type, false, 0).data, m, 1, {}, problem.x.type};
      problem.quantization = {floats(16),
                              floats(n * m / 256),
                              floats(256),
                              floats(n * m / 16384 + 1),
                              matrix(1, 1, 0, false, 0),
                              6,
                              8};
    } else if (weight) {
      problem.weight = matrix(n, m, vector_type, false, 0);
    }
    if ((layout & 16) != 0) problem.nonlinearity = {true, Activation::kSilu};
    if ((layout & 32) != 0) problem.nonlinearity.norm_weight = matrix(k, 1, vector_type, false, 0);
    if (pairs > 0) problem.index = {index, 1, repeat, pairs};
    return problem;
  }

  Shape shape() const {
    // Only the alignment of an address counts.
    char* base = reinterpret_cast<char*>(uintptr_t{4096});
    return shape_of(place(base, this));
  }
};

// Calls visit() with all fields, in their order on a line.
void fields(Spec& s, auto visit) {
  visit(s.n, s.k, s.m, s.vectors, s.factor_type, s.vector_type, s.layout, s.pairs, s.repeat,
        s.weight, s.add, s.slices);
}

void fields(Device& d, auto visit) {
  visit(d.sms, d.shared_per_sm, d.shared_per_block, d.arch, d.gigabytes_per_second, d.cooperative);
  for (int& count : d.clusters) visit(count);
}

void fields(gemv::Config& c, auto visit) {
  visit(c.tile_vectors, c.cluster_fused);
  for (gemv::TileConfig& tile : c.tile) visit(tile.rows, tile.splits, tile.cluster_split);
}

void fields(GemmConfig& c, auto visit) {
  visit(c.tile_rows, c.tile_vectors, c.split_k, c.cluster, c.warp_rows, c.stages);
}

void fields(thin::Config& c, auto visit) { visit(c.tile_vectors, c.cluster, c.stages); }

void fields(few_rows::Config& c, auto visit) {
  visit(c.tile_vectors, c.cluster, c.cuts, c.loads_early);
}

void fields(TmaConfig& c, auto visit) { visit(c.rows, c.vectors, c.split_k, c.stages); }

void fields(wide::Config& c, auto visit) {
  for (TmaConfig& tile : c.tile) fields(tile, visit);
}

void fields(layer::Config& c, auto visit) {
  fields(c.down, visit);
  fields(c.direct, visit);
  fields(c.staged, visit);
  visit(c.prefetch_bytes);
}

void fields(many_rows::Config& c, auto visit) {
  int grouping = static_cast<int>(c.grouping);
  visit(grouping, c.sort_window);
  c.grouping = static_cast<Grouping>(grouping);
  for (GemmConfig& gemm : c.gemm) fields(gemm, visit);
}

template <class T>
T read(std::istream& in) {
  T value;
  fields(value, [&](auto&... field) { (in >> ... >> field); });
  return value;
}

std::string text_of(auto value) {
  std::string text;
  fields(value, [&](auto... field) { ((text += std::to_string(field) + ' '), ...); });
  return text;
}

}  // namespace lowrank::tune
