// Both phases are one routine, Y = epilogue(M X) over a tile. kernels.cuh makes kernels of it.
#pragma once

#include "lowrank/blocks/nonlinearity.cuh"
#include "lowrank/kernels/gemv/mainloop.cuh"
#include "lowrank/kernels/gemv/operands.cuh"
#include "lowrank/kernels/gemv/partials.cuh"
#include "lowrank/kernels/gemv/reduce.cuh"

namespace lowrank::gemv {

// The rows that a thread finishes at once.
template <class Mainloops>
inline constexpr int kStoreRows = Mainloops::kVectors == 1 ? 1 : 4;

// Where a tile's totals go. With kPins, a tile works this out while its loads are in flight, which
// gains 0.2 us. A kernel that has no registers to spare for it does so after the mainloop.
template <bool kPins, class Make>
class Destination {
 public:
  LOWRANK_DEVICE explicit Destination(Make make) : make_(make) {
    if constexpr (kPins) {
      early_ = make(static_cast<int>(blockIdx.x));
      early_.pin();
    }
  }

  // The compiler must not see that the block's number is the one that it has used already.
  LOWRANK_DEVICE auto get() const {
    return kPins ? early_ : make_(ptx::opaque(static_cast<int>(blockIdx.x)));
  }

 private:
  Make make_;
  std::invoke_result_t<Make, int> early_;
};

template <class Mainloops, class Loop, bool kUnaligned, bool kPins, OperandFinder Operands>
LOWRANK_DEVICE void down_tile(const Params& params, const Operands& operands, const Sync& sync) {
  using T = typename Mainloops::Element;
  using Value = Acc<T>;
  constexpr int kVectors = Mainloops::kVectors;
  constexpr int kRows = kStoreRows<Mainloops>;
  const Vectors vectors = operands.vectors();
  const Tiling& tiling = params.phase[kDown].tiling;
  const FactorView factor = operands.factor(params, kDown);
  const int blocks = 1 << params.fused_cluster_log2;
  const auto tile_at = [&](int block) {
    return tile_of < kUnaligned &&
           Loop::kByRows > (factor, tiling, params.cluster_fused ? block & (blocks - 1) : block);
  };
  Tile tile = tile_at(static_cast<int>(blockIdx.x));
  tile.stays_in_l2 = params.stays_in_l2;
  if (LOWRANK_RARELY(tile.rows <= 0)) return sync.init_cluster(kDown);
  const SharedVectors<T> x(tiling, vectors);
  Loop loop(factor, tile, tiling);
  std::conditional_t<kUnaligned, UnalignedXLoader<T, kVectors>, AlignedXLoader<T, kVectors>> loader(
      params.x, operands.x_offset, tile, vectors, loop.shift(), x);
  loop.load();
  sync.init_cluster(kDown);
  // Several unaligned vectors hold too many registers to wait for what follows.
  constexpr bool kLoadsXFirst = kUnaligned && kVectors > 1;
  if constexpr (kLoadsXFirst) loader.finish();

  const Totals<Value, kRows> totals(tiling, tile, vectors);
  const ThreadMap map = map_threads<kVectors>(vectors, false);
  const Partials<Value> partials(params, operands.first_partial, map);
  const int split = tile.split >> tiling.cluster_split_log2;
  const auto make_outputs = [&](int block) {
    const Tile own = tile_at(block);
    const Totals<Value, kRows> sums(tiling, own, vectors);
    // In a cluster-fused plan, a thread for each block of the cluster takes each fragment.
    ThreadMap senders = map;
    senders.first >>= params.fused_cluster_log2;
    senders.step >>= params.fused_cluster_log2;
    const int row = sums.row + senders.first * kRows * own.row_step;
    return sums.outputs(senders, partials.at(own.split >> tiling.cluster_split_log2, row),
                        own.row_step << params.gather_log2);
  };
  const Destination<kPins, decltype(make_outputs)> destination(make_outputs);
  const TileSums<Value> sums = loop.template view<kPins>(totals.warps);
  if (LOWRANK_RARELY(params.has_extra[kDown])) {
    const Matrix& middle = params.middle;
    totals.template stage_extra<kRows>(map, 0, [&](const auto& rows) {
      // One by one, since the factor leaves no registers for more.
      Fragment<Value, kRows> weights;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        weights.values[i] = read<T>(middle, operands.coord.offset(middle, rows[i]));
      return weights;
    });
  }
  if constexpr (!kLoadsXFirst) loader.finish();
  sync.barrier(kDown);
  loop.run(x, sums);
  totals.collect(sync, kDown, map);
  auto outputs = destination.get();
  outputs.for_each(params.has_extra[kDown], [&](auto total, const auto& extra) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Value& value = total.values[i];
      if (params.has_extra[kDown]) value *= extra.values[i];
      // In one part, the up phase takes B X as it is.
      if constexpr (Mainloops::kRoundsToTf32) {
        if (params.partials_log2 == 0 && !params.is_nonlinear) value = ptx::cvt_tf32(value);
      }
    }
    put_partials(params, sync, partials, outputs, map.first & (blocks - 1), split,
                 totals.row + outputs.at * tile.row_step, tile.row_step, total);
  });
}

// Copies a tile's part of B X out for the backward pass, with zeros past the rank.
template <class Mainloops, OperandFinder Operands>
LOWRANK_DEVICE void save_down(const Params& params, const Operands& operands, const Tile& tile,
                              int shift) {
  using T = typename Mainloops::Element;
  const Tiling& tiling = params.phase[kUp].tiling;
  const Vectors vectors = operands.vectors();
  const ThreadMap map = map_threads<Mainloops::kVectors>(vectors, false);
  const Acc<T>* from = SharedVectors<Acc<T>>(tiling, vectors)[map.slot] + shift;
  const int rows = min(tiling.split_cols, params.phase[kUp].factor.cols - tile.start);
  for_each_fragment<1>(map, rows, [&](int row) {
    const int64_t offset = operands.coord.offset(params.saved, tile.start + row, map.vector);
    static_cast<Saved<T>*>(params.saved.data)[offset] =
        static_cast<Saved<T>>(row < tile.cols ? from[row] : 0);
  });
}

template <class Mainloops>
LOWRANK_DEVICE BlockNonlinearity<kThreads, Mainloops::kVectors == 1 ? 2 : 4> nonlinearity_of(
    const Params& params, const Tile& tile) {
  return {params.nonlinearity, params.nonlinearity_offset, tile.cols};
}

// Every block applies it to its own copy of B X, which is quicker than a launch between the phases.
template <class Mainloops>
LOWRANK_DEVICE void apply_nonlinearity(const Params& params, const Sync& sync, const Tile& tile,
                                       const SharedVectors<float>& t, int shift) {
  nonlinearity_of<Mainloops>(params, tile)
      .apply(
          t.count, [&](int slot) { return t[slot] + shift; },
          [&](int slot, int rank, float value) {
            t[slot][shift + rank] = Mainloops::kRoundsToTf32 ? ptx::cvt_tf32(value) : value;
          },
          [&] { sync.barrier(kUp); });
  sync.barrier(kUp);
}

template <class Mainloops, class Loop, Mainloop kMainloop, bool kUnaligned, bool kPins,
          OperandFinder Operands>
LOWRANK_DEVICE void up_tile(const Params& params, const Operands& operands, const Sync& sync) {
  using T = typename Mainloops::Element;
  using Value = Acc<T>;
  constexpr int kRows = kStoreRows<Mainloops>;
  const Vectors vectors = operands.vectors();
  const Tiling& tiling = params.phase[kUp].tiling;
  const FactorView factor = operands.factor(params, kUp);
  Tile tile = tile_of<kUnaligned>(factor, tiling, blockIdx.x);
  tile.stays_in_l2 = params.stays_in_l2;
  if (LOWRANK_RARELY(tile.rows <= 0)) {
    sync.init_cluster(kUp);
    if (params.cluster_fused) receive_partials<Value>(params, sync, vectors, tile.cols);
    return sync.skip_up();
  }
  Loop loop(factor, tile, tiling);
  loop.load();

  const SharedVectors<Value> x(tiling, vectors);
  const Totals<Value, kRows> totals(tiling, tile, vectors);
  const ThreadMap map = map_threads<Mainloops::kVectors>(vectors, params.y.vectors_adjacent);
  const int64_t stride = times(tile.row_step, params.y.row_stride);
  const auto make_outputs = [&](int block) {
    const Tile own = tile_of<kUnaligned>(factor, tiling, block);
    const Totals<Value, kRows> sums(tiling, own, vectors);
    const int size = operand_size<T>(params.y.type);
    const int64_t first = operands.y_offset + times(map.vector, params.y.vector_stride) +
                          times(sums.row + map.first * kRows * own.row_step, params.y.row_stride);
    return sums.outputs(map, static_cast<char*>(params.y.data) + first * size, stride * size);
  };
  const Destination<kPins, decltype(make_outputs)> destination(make_outputs);
  PartialsLoader<Mainloops, kUnaligned> loader(params, operands.first_partial, vectors, tile,
                                               loop.shift(), x);
  if constexpr (kPins) loader.pin();
  const TileSums<Value> sums = loop.template view<kPins>(totals.warps);
  // It waits in shared memory, where it takes no register from the mainloop.
  auto* const scale = shared_at<Scale<Value>>(kScaleOffset);
  if (thread_id() == 0) *scale = operands.scale();
  if (LOWRANK_RARELY(params.has_extra[kUp])) {
    if (const Matrix& add = params.epilogue.add; kRows > 1 && add.data != nullptr) {
      const int size = operand_size<T>(add.type);
      const int64_t first = operands.coord.offset(add, operands.first_row, map.vector);
      totals.prefetch(map, static_cast<const char*>(add.data) + first * size,
                      add.row_stride * size);
    }
    // Only the mainloop for many rows gives a thread several of one vector.
    constexpr int kCount = kMainloop == Mainloop::kManyRows ? 4 : kRows;
    totals.template stage_extra<kCount>(map, operands.first_row, [&](const auto& rows) {
      return terms_of<T>(params.epilogue, operands.coord, rows, map.vector);
    });
  }
  constexpr bool kMayBeNonlinear =
      std::is_same_v<Operands, PlainOperands<T, Mainloops::kVectors>> && sizeof(Value) == 4;
  if (kMayBeNonlinear && LOWRANK_RARELY(params.is_nonlinear))
    nonlinearity_of<Mainloops>(params, tile).load_operands(tile.start);
  sync.init_cluster(kUp);
  loader.finish(params, sync, vectors);
  sync.barrier(kUp);
  if constexpr (kMayBeNonlinear) {
    if (LOWRANK_RARELY(params.is_nonlinear))
      apply_nonlinearity<Mainloops>(params, sync, tile, x, loop.shift());
  }
  loop.run(x, sums);
  totals.collect(sync, kUp,
                 kPins ? map
                       : map_threads<Mainloops::kVectors>(vectors, params.y.vectors_adjacent,
                                                          fresh_thread_id()));
  auto outputs = destination.get();
  outputs.for_each(params.has_extra[kUp], [&, own = operands.scale_for_vector(*scale, map.vector)](
                                              auto total, const auto& extra) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) total.values[i] = own.apply(total.values[i], extra.values[i]);
    with_operand_type<T>(params.y.type, [&]<class Element>(Element) {
      store_fragment<kRows>(reinterpret_cast<Element*>(outputs.to), stride, outputs.left,
                            total.values);
    });
  });
  if (LOWRANK_RARELY(params.saves)) {
    const Tile own = tile_of<kUnaligned>(factor, tiling, ptx::opaque(static_cast<int>(blockIdx.x)));
    if (own.row == 0) save_down<Mainloops>(params, operands, own, loop.shift());
  }
}

template <MainloopSet Mainloops, Phase kPhase, Mainloop kMainloop, bool kUnaligned, bool kPins,
          OperandFinder Operands>
LOWRANK_DEVICE void run_tile(const Params& params, const Operands& operands, const Sync& sync) {
  using Loop = std::conditional_t<kMainloop == Mainloop::kColumns, typename Mainloops::Columns,
                                  typename Mainloops::template Rows<kMainloop, kUnaligned>>;
  if constexpr (kPhase == kDown) {
    down_tile<Mainloops, Loop, kUnaligned, kPins>(params, operands, sync);
  } else {
    up_tile<Mainloops, Loop, kMainloop, kUnaligned, kPins>(params, operands, sync);
  }
}

}  // namespace lowrank::gemv
