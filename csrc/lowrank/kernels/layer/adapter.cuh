// What the adapter warps of a block do while the others stream W: for each of the block's results
// they leave  scale * A T + add + bias  in shared memory. They go through the vectors in
// groups that share a pair and fill one mma.
#pragma once

#include "lowrank/blocks/down_projection.cuh"
#include "lowrank/blocks/rank_loader.cuh"
#include "lowrank/kernels/layer/params.h"

namespace lowrank::layer {

LOWRANK_DEVICE int adapter_thread(const AdapterParams& params) {
  return fresh_thread_id() - params.first_thread;
}
LOWRANK_DEVICE void adapter_barrier(const AdapterParams& params) {
  ptx::bar_sync(2, params.threads);
}

// blockIdx.y counts the tiles of vectors. Below, vectors are numbered within the tile.
struct TileVectors {
  int first;
  int count;

  static LOWRANK_DEVICE TileVectors of_block(const AdapterParams& params) {
    const int first = static_cast<int>(blockIdx.y) * params.tile_vectors;
    return {first, min(params.tile_vectors, params.vectors - first)};
  }
};

// It lies in the header of shared memory, after the mbarriers.
struct Groups {
  static constexpr int kNoVector = 0xff;
  int pair_of_vector[kTileVectors];
  uint8_t members[kTileVectors][kOctet];
  int count;

  static LOWRANK_DEVICE Groups& get() { return *shared_at<Groups>(kCacheLineBytes); }

  // By the first adapter warp. A lane has two vectors.
  LOWRANK_DEVICE void find(const IndexParams& index, int first, int vectors) {
    const int lane = lane_id();
    int pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = lane + i * kWarpSize;
      pairs[i] = pair_of_vector[vector] =
          vector < vectors ? pair_of(index, first + vector) : kNoPair;
    }
    const auto put = [&](int place, int vector) {
      members[place / kOctet][place % kOctet] = vector;
    };
    for (int placed = 0;; placed = round_up(placed, kOctet)) {
      const int left = max(pairs[0], pairs[1]);
      const unsigned lanes = __ballot_sync(kWholeWarp, left >= 0);
      if (lanes == 0) {
        if (lane == 0) count = placed / kOctet;
        return;
      }
      const int pair = __shfl_sync(kWholeWarp, left, __popc(~lanes & (lanes - 1)));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned matches = __ballot_sync(kWholeWarp, pairs[i] == pair);
        if (pairs[i] == pair) {
          put(placed + __popc(matches & ((1U << lane) - 1)), lane + i * kWarpSize);
          pairs[i] = kNoPair;
        }
        placed += __popc(matches);
      }
      if (placed + lane < round_up(placed, kOctet)) put(placed + lane, kNoVector);
    }
  }
};
static_assert(kCacheLineBytes + sizeof(Groups) <= kGemmHeaderBytes);

// A group's A, from the first row that the block needs.
struct alignas(kChunkBytes) GroupFactor {
  FoundFactor a;
  float scale;
  int16_t first_rank;  // In T.
  bool is_aligned;
};
static_assert(sizeof(GroupFactor) == kGroupBytes);

// The last and the first slice that have that row. They differ if the slices are summed.
LOWRANK_DEVICE int last_slice_of(const FactorTable& table, int row) {
  int slice = table.slices - 1;
  while (row < table.span[slice].first_row) --slice;
  return slice;
}

LOWRANK_DEVICE int slice_of(const FactorTable& table, int row) {
  int slice = 0;
  while (row >= table.span[slice].first_row + table.span[slice].rows) ++slice;
  return slice;
}

// Sets the terms to add + bias. A thread keeps to four rows. The first warp has other work.
template <class T>
LOWRANK_DEVICE void start_terms(const AdapterParams& params, TileVectors vectors, int top,
                                int rows) {
  constexpr int kCount = 4;
  const int lanes_log2 = 32 - __clz((rows - 1) / kCount);
  const int thread = adapter_thread(params) - kWarpSize;
  const int row = (thread & ((1 << lanes_log2) - 1)) * kCount;
  if (thread < 0 || row >= rows) return;
  int own[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) own[i] = top + min(row + i, rows - 1);
  const auto bias = read_rows<float>(params.epilogue.bias, {}, own);
  float* to = shared_at<float>(params.terms_offset) + row;
#pragma unroll 1
  for (int vector = thread >> lanes_log2; vector < vectors.count;
       vector += (params.threads - kWarpSize) >> lanes_log2) {
    const bool bad = Groups::get().pair_of_vector[vector] == kOutOfRange;
    const auto scale = bad ? Scale<float>::out_of_range() : Scale<float>::missing();
    auto terms = read_rows<T>(params.epilogue.add, {}, own, vectors.first + vector);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      terms.values[i] = scale.apply(0, terms.values[i] + bias.values[i]);
    *reinterpret_cast<decltype(terms)*>(to + vector * params.terms_pitch) = terms;
  }
}

// A lane's ranks as both high limbs, and then both low limbs.
template <class F>
LOWRANK_DEVICE uint4 split_ranks(uint4 ranks) {
  const auto front = Limbs<F, true>::at(&ranks, 0);
  const auto back = Limbs<F, true>::at(&ranks, 1);
  return {front.high, back.high, front.low, back.low};
}

// Waits for the T of the slices that those rows belong to, and brings it to shared memory as limbs.
LOWRANK_DEVICE void gather_down(const AdapterParams& params, const FactorTable& table,
                                TileVectors vectors, int top, int rows) {
  const FactorTable::Span& last = table.span[last_slice_of(table, top + rows - 1)];
  const int first = table.span[slice_of(table, top)].first_rank;
  const int ranks = last.first_rank + last.padded_rank - first;
  const Divisor by_chunks(max(1, ranks / kLaneRanks));
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 1
    for (int item = adapter_thread(params); item < vectors.count * ranks / kLaneRanks;
         item += params.threads) {
      const int at = by_chunks.divide(item) * (params.t.pitch - ranks) + first + item * kLaneRanks;
      visit(params.t.data + vectors.first * params.t.pitch + at,
            *shared_at<uint4>(params.t_offset + at * int{sizeof(float)}));
    }
  };
  ptx::griddepcontrol_wait();
  if (params.t.partials == 1) {
    for_each_chunk([](const float* from, uint4& to) { ptx::cp_async_cg(&to, from, kChunkBytes); });
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }
  for_each_chunk([&](const float* from, uint4& to) {
    to = split_ranks<float>(params.t.partials == 1 ? to : sum_partials(params.t, from));
  });
}

// Asks L2 for so many rows of an A. A thread takes one.
template <class F>
LOWRANK_DEVICE void prefetch_rows(const AdapterParams& params, const FoundFactor& a, int rows) {
  if (adapter_thread(params) >= rows) return;
  const char* row = a.data + times(adapter_thread(params), a.row_bytes);
#pragma unroll 1
  for (int rank = a.rank - 1; rank >= 0; rank -= kCacheLineBytes / int{sizeof(F)})
    ptx::prefetch_l2(row + times(rank, a.col_bytes));
}

// The products for those of a block's rows that belong to one slice. An item is one step of ranks,
// of one band of rows, for a run of groups with one pair. Each warp numbers its own from 0. All
// steps of a band and a group are one warp's, so no two warps add to the same term. Summed slices
// are all taken at once: each group then stands for one group in each of them.
template <class F, bool kHasSpareRegister>
class SliceProducts {
 public:
  // The items that the registers hold.
  static constexpr int kAtOnce =
      ptx::kIsBlackwell && !kHasSpareRegister && std::is_same_v<F, Float16> ? 2 : 4;
  using Held = uint4[kAtOnce][2];

  LOWRANK_DEVICE SliceProducts(const AdapterParams& params, const FactorTable& table, int slice,
                               int top, int rows)
      : params_(params),
        first_row_(max(0, table.span[slice].first_row - top)),
        rows_(min(rows, table.span[slice].first_row + table.span[slice].rows - top) - first_row_),
        per_band_(per_band()) {
    const Groups& groups = Groups::get();
    const int group = adapter_thread(params);
    if (group < groups.count << params.summed_log2) {
      const int pair = groups.pair_of_vector[members_of(group)[0]];
      const int wanted = slice + (group & params.summed_mask);
      const int own = min(wanted, table.slices - 1);
      FoundFactor a = find_factor(table, own, own == wanted ? pair : kNoPair, kUp);
      a.data += times(top + first_row_ - table.span[slice].first_row, a.row_bytes);
      factors()[group] = {a, scale_for<float>(params.epilogue, pair, a.rank, a.scale).factor,
                          static_cast<int16_t>(table.span[own].first_rank),
                          has_aligned_ranks<F>(a)};
    }
    adapter_barrier(params);
    counts_ = groups.count << (8 + params.summed_log2) | params.steps_log2;
    if (kHasSpareRegister && LOWRANK_RARELY(table.ranks.data != nullptr)) {
      int rank = 1;
#pragma unroll 1
      for (int i = lane_id(); i < groups.count; i += kWarpSize)
        rank = max(rank, factors()[i].a.rank);
      counts_ = groups.count << 8 | (32 - __clz((ptx::warp_max(rank) - 1) / kStepRanks));
    }
  }

  LOWRANK_DEVICE bool has_item(int number) const { return item(number).group < group_count(); }

  LOWRANK_DEVICE void prefetch() const {
#pragma unroll 1
    for (int group = 0; group < min(group_count(), params_.distinct_groups); ++group)
      prefetch_rows<F>(params_, factors()[group].a, rows_);
  }

  LOWRANK_DEVICE void load(int first, Held& held) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Item own = item(first + i);
      const GroupFactor& factor = factors()[own.group];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = min(own.row + 8 * half, rows_ - 1);
        held[i][half] = own.group >= group_count() ? uint4{}
                        : factor.is_aligned        ? load_ranks<F, true>(factor.a, row, own.rank)
                                                   : load_ranks<F, false>(factor.a, row, own.rank);
      }
    }
  }

  LOWRANK_DEVICE void split(int first, Held& held) const {
#pragma unroll
    for (int i = 0; i < kAtOnce && (i == 0 || has_item(first + i)); ++i) {
      for (uint4& ranks : held[i]) ranks = split_ranks<F>(ranks);
    }
  }

  // For that group of each item's run.
  LOWRANK_DEVICE void add_to_terms(int first, int in_run, const Held& held) const {
    float sums[4];
    Item own;
    int ranks_left = 0;
    int t = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (step_of(i) == 0) {
        own = item(ptx::opaque(first + i));
        own.group += in_run << params_.summed_log2;
        if (own.group >= group_count()) return;
        const int vector = members_of(own.group)[quad_id()];
        ranks_left = vector != Groups::kNoVector ? factors()[own.group].a.rank - own.rank : 0;
        t = params_.t_offset +
            (vector * params_.t.pitch + factors()[own.group].first_rank + own.rank) * 4;
        for (float& sum : sums) sum = 0;
      }
      const uint4 ranks = ranks_left > 0 ? *shared_at<uint4>(t) : uint4{};
      ranks_left -= kStepRanks;
      t += kStepRanks * 4;
      const auto& [upper, lower] = held[i];
      const Limbs<F, true> a[] = {
          {upper.x, upper.z}, {lower.x, lower.z}, {upper.y, upper.w}, {lower.y, lower.w}};
      const Limbs<float, true> b[] = {{ranks.x, ranks.z}, {ranks.y, ranks.w}};
      mma_limbs<BFloat16>(sums, a, b);
      if (step_of(i + 1) == 0 || i + 1 == kAtOnce) add_sums(own, sums);
    }
  }

 private:
  // With its first group, and the lane's first row and rank.
  struct Item {
    int group;
    int row;
    int rank;
  };

  // All reads come before the first write, which the compiler could not move them past.
  LOWRANK_DEVICE void add_sums(const Item& own, const float (&sums)[4]) const {
    const GroupFactor& factor = factors()[own.group];
    const Scale<float> scale{factor.scale};
    const int rows = factor.a.rank > 0 ? rows_ : 0;
    const uint8_t* pair = members_of(own.group) + 2 * lane_in_quad();
    const int members[] = {pair[0], pair[1]};
    const auto for_each_term = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = own.row + i / 2 * 8;
        const int at = members[i % 2] * params_.terms_pitch + first_row_ + row;
        if (members[i % 2] != Groups::kNoVector && row < rows)
          visit(i, shared_at<float>(params_.terms_offset)[at]);
      }
    };
    float before[4] = {};
    for_each_term([&](int i, float term) { before[i] = term; });
    for_each_term([&](int i, float& term) { term = scale.apply(sums[i], before[i]); });
  }

  LOWRANK_DEVICE const uint8_t* members_of(int group) const {
    return Groups::get().members[group >> params_.summed_log2];
  }
  LOWRANK_DEVICE int group_count() const { return counts_ >> 8; }
  // So many steps cover the largest true rank of any group, or without the register the padded one.
  LOWRANK_DEVICE int steps_log2() const {
    return kHasSpareRegister ? counts_ & 31 : params_.steps_log2;
  }
  LOWRANK_DEVICE int bands() const { return ceil_div(rows_, kBand); }
  LOWRANK_DEVICE float per_band() const {
    return __fdividef(1, static_cast<float>(ptx::opaque(bands())));
  }
  LOWRANK_DEVICE int step_of(int number) const { return number & ((1 << steps_log2()) - 1); }
  LOWRANK_DEVICE GroupFactor* factors() const {
    return shared_at<GroupFactor>(params_.groups_offset);
  }

  LOWRANK_DEVICE Item item(int number) const {
    const int turn = number >> steps_log2();
    const int unit = (adapter_thread(params_) + (turn >> params_.summed_log2) * params_.threads) >>
                     floor_log2(kWarpSize);
    // It is exact for numbers this small, and far shorter than an integer division.
    const auto run = static_cast<int>((static_cast<float>(unit) + 0.5F) *
                                      (kHasSpareRegister ? per_band_ : per_band()));
    return {(run * params_.run_groups << params_.summed_log2) + (turn & params_.summed_mask),
            (unit - run * bands()) * kBand + quad_id(),
            step_of(number) * kStepRanks + lane_in_quad() * kLaneRanks};
  }

  const AdapterParams& params_;
  int first_row_;  // It counts from the block's first.
  int rows_;
  float per_band_;
  int counts_;  // Two numbers share this register.
};

// The first items are in registers, and the others in L2, before T has come.
template <class F, bool kHasSpareRegister>
LOWRANK_DEVICE void add_products(const AdapterParams& params, const FactorTable& table,
                                 TileVectors vectors, int top, int rows) {
  using Products = SliceProducts<F, kHasSpareRegister>;
  bool has_t = false;
#pragma unroll 1
  for (int slice = slice_of(table, top); slice <= last_slice_of(table, top + rows - 1);
       slice += params.summed_mask + 1) {
    if (table.span[slice].rows == 0) continue;
    if (has_t)
      adapter_barrier(params);  // Until then, a warp may be reading the last slice's factors.
    const Products products(params, table, slice, top, rows);
#pragma unroll 1
    for (int first = 0; !has_t || products.has_item(first); first += Products::kAtOnce) {
      typename Products::Held held;
      products.load(first, held);
      if (!has_t && products.has_item(Products::kAtOnce - 1)) products.prefetch();
      if constexpr (Limbs<F, true>::kHasLow) products.split(first, held);
      if (!has_t) {
        gather_down(params, table, vectors, top, rows);
        adapter_barrier(params);
        has_t = true;
      }
#pragma unroll 1
      for (int in_run = 0; in_run < params.run_groups; ++in_run)
        products.add_to_terms(first, in_run, held);
    }
  }
}

template <class F>
LOWRANK_DEVICE void save_down(const AdapterParams& params, const FactorTable& table,
                              TileVectors vectors) {
  const int fragments = ceil_div(params.saved_rows, kLaneRanks);
#pragma unroll 1
  for (int item = adapter_thread(params); item < vectors.count * fragments;
       item += params.threads) {
    const int vector = item / fragments;
    save_fragment<F>(params.t, params.saved, params.saved_rows, vectors.first + vector,
                     item % fragments * kLaneRanks,
                     find_factor(table, 0, Groups::get().pair_of_vector[vector], kDown).rank);
  }
}

// For `rows` rows of Y from `top` on.
template <class T, bool kHasSpareRegister>
LOWRANK_DEVICE void compute_adapter_terms(const AdapterParams& params, const FactorTable& table,
                                          TileVectors vectors, int top, int rows) {
  if (rows == 0) return ptx::griddepcontrol_wait();
  if (adapter_thread(params) < kWarpSize)
    Groups::get().find(table.index, vectors.first, vectors.count);
  adapter_barrier(params);
  start_terms<T>(params, vectors, top, rows);
  const auto run = [&]<class F>(F) {
    add_products<F, kHasSpareRegister>(params, table, vectors, top, rows);
    if (LOWRANK_RARELY(params.saved_rows > 0 && blockIdx.x == 0))
      save_down<F>(params, table, vectors);
  };
  table.type == DType::kFloat32 ? run(float{}) : run(T{});
}

}  // namespace lowrank::layer
