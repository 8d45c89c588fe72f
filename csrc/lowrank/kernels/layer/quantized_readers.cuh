// How each of the two mainloops is fed from a 4-bit W.
#pragma once

#include <climits>

#include "lowrank/blocks/gemm.cuh"
#include "lowrank/blocks/sm90_mainloop.cuh"
#include "lowrank/kernels/layer/dequantizer.cuh"

namespace lowrank::layer {

// Without stages. In a round of 128 columns a lane loads one chunk of each of its rows: 32
// neighbouring codes, which have one scale. It takes the same columns of x, 8 for each step.
template <class T, WarpShape kWarp>
class DirectCodes {
  using Gemm = TileGemm<T, T, kWarp>;

 public:
  // For the tile from `top` on, and `split` of its columns. The first loads are issued here.
  LOWRANK_DEVICE DirectCodes(const DirectParams& params, const Gemm& gemm, int top,
                             const ColumnSplit& split)
      : params_(params),
        dequantizer_(params.quantized),
        row_(top + gemm.place().top + quad_id()),
        col_(split.first + gemm.place().part * kRoundCols + lane_in_quad() * kLaneCodes),
        end_(split.first + split.count) {
    load();
    dequantizer_.prepare(kGemmThreads, top, gemm.rows);
    gemm_barrier();
  }

  // `x` begins at the tile's first vector.
  LOWRANK_DEVICE void multiply(Gemm& gemm, const char* x) {
    const WarpPlace place = gemm.place();
    if (place.top >= gemm.rows || place.first_slot >= gemm.vectors) return;
    const char* vectors[Gemm::kOctets];
#pragma unroll
    for (int i = 0; i < Gemm::kOctets; ++i) {
      const int slot = min(place.first_slot + kOctet * i + quad_id(), gemm.vectors - 1);
      vectors[i] = x + times(slot, params_.vector_bytes);
    }
#pragma unroll 1
    while (col_ - lane_in_quad() * kLaneCodes < end_) {
      uint32_t words[Gemm::kRows][4];
      uint32_t scales[Gemm::kRows];
      memcpy(words, codes_, sizeof words);
#pragma unroll
      for (int i = 0; i < Gemm::kRows; ++i) {
        const float scale = dequantizer_.scale(scales_[i]);
        scales[i] = narrow_pair<T>(scale, scale);
      }
      const int col = col_;
      col_ += kRoundCols << gemm.tiling.col_warps_log2;
      load();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        // With the most vectors, the registers hold only two steps.
        if (Gemm::kOctets > 2 && step == 2) ptx::hold_back_reads();
        Piece<T> vector_pieces[Gemm::kOctets];
#pragma unroll
        for (int i = 0; i < Gemm::kOctets; ++i) {
          vector_pieces[i] = col < end_ ? AlignedLoader<T, Source::kL1>::load_aligned(
                                              vectors[i], col + step * kLaneCols)
                                        : Piece<T>{};
        }
        Piece<T> row_pieces[Gemm::kRows];
#pragma unroll
        for (int i = 0; i < Gemm::kRows; ++i) {
          const auto pair = [&](int byte) {
            return dequantizer_.pair(words[i][step], dequantizer_.selector(byte), scales[i]);
          };
          row_pieces[i] = {{{pair(0), pair(1), pair(2), pair(3)}}};
        }
        gemm.multiply(row_pieces, vector_pieces);
      }
    }
  }

 private:
  static constexpr int kLaneCodes = 2 * kChunkBytes;
  static constexpr int kRoundCols = 4 * kLaneCodes;
  // The registers hold one round ahead, which is too little to hide DRAM. L2 holds these.
  static constexpr int kRoundsAhead = 3;

  LOWRANK_DEVICE void load() {
    if (col_ >= end_) return;
    const Weight& weight = params_.weight;
    const int ahead = kRoundsAhead * kRoundCols << params_.tiling.col_warps_log2;
#pragma unroll
    for (int i = 0; i < Gemm::kRows; ++i) {
      const int row = min(row_ + 8 * i, weight.rows - 1);
      const char* from = weight.data + times(row, weight.row_bytes) + col_ / 2;
      codes_[i] = ptx::ld_streaming(from);
      if (i == lane_in_quad() && col_ + ahead < end_) ptx::prefetch_l2(from + ahead / 2);
      scales_[i] = dequantizer_.load_scale(dequantizer_.run_at(row, col_));
    }
  }

  const DirectParams& params_;
  const Dequantizer<T> dequantizer_;
  int row_;
  int col_;
  int end_;
  uint4 codes_[Gemm::kRows] = {};
  LoadedScale scales_[Gemm::kRows];
};

// Two warps on each scheduler keep the look-ups busy, so a tile has two warpgroups whatever its
// rows. The warps that are left over share a band with others, and they take the stages in turns:
//
//   warp        0  1  2  3  4  5  6  7
//   4 bands     0  1  2  3  0  1  2  3
//   5 bands     0  1  2  3  4  4  4  4      Only with mma, since wgmma ties four warps together.
//   6 bands     0  1  2  3  4  5  4  5
struct WarpTurns {
  int band;
  int own;  // The first stage that is this warp's.
  int count_log2;
  int distance;  // Between the warps of a band.

  LOWRANK_DEVICE WarpTurns(const TmaTiling& tiling, int warp, bool by_mma) {
    constexpr int kWarps = kWgmmaThreads / kWarpSize;
    const int rest = tiling.tile_rows - kWgmmaRows;
    const bool splits_group = by_mma && rest > 0 && warp >= kWarps && rest <= 2 * kBand;
    const int first = splits_group ? kWarps : 0;
    const int distance_log2 = splits_group ? (rest > kBand ? 1 : 0) : rest > 0 ? 3 : 2;
    distance = 1 << distance_log2;
    band = first + (warp & (distance - 1));
    own = (warp - first) >> distance_log2;
    count_log2 = (splits_group ? 2 : 3) - distance_log2;
  }
};

// From stages. A stage has a swizzled line of each row: 256 codes, in four panels of two chunks.
// Lane i of a quad loads the scales of panel i, one turn ahead.
template <TmaLoop kLoop>
class StagedCodes {
  using T = ElementOf<kLoop.type>;
  using Sums = typename TmaMainloop<kLoop>::Sums;

 public:
  // A barrier must follow.
  LOWRANK_DEVICE StagedCodes(const StagedParams& params, const TmaTile& tile)
      : tiling_(params.tiling), dequantizer_(params.quantized) {
    const WarpTurns turns = turns_of(tiling_);
    const int rows = min(tiling_.tile_rows, tiling_.rows - tile.top);
    turns_log2_ = turns.count_log2;
    skipped_ = kByMma && turns.band * kBand >= rows ? INT_MAX : turns.own;
    const int col =
        (tile.first_step + turns.own) * kLoop.step_cols() + lane_in_quad() * kLoop.panel_cols();
    const int own =
        turns.band * kBand + first_row_of<Rows::kAligned>(quad_id()) + takes_second_row_first();
    const int row = own < tiling_.tile_rows ? own : own % 8;
    run_ = dequantizer_.run_at(tile.top + row, col);
    last_run_ = dequantizer_.run_at(tile.top + row, tiling_.cols);
    to_other_row_ = dequantizer_.run_at(tile.top + (row ^ 1), col) - run_;
    first_ = tiling_.matrix_offset + row * kCacheLineBytes + row % 8 * kChunkBytes;
    load_scales();
    dequantizer_.prepare(tiling_.threads, tile.top, rows);
  }

  // `vectors` is wgmma's address of the stage.
  LOWRANK_DEVICE void add_stage(Sums& sums, const char* stage, uint32_t vectors) {
    if (skipped_-- > 0) return;
    skipped_ = (1 << turns_log2_) - 1;
    const uint32_t scales =
        narrow_pair<T>(dequantizer_.scale(scales_[0]), dequantizer_.scale(scales_[1]));
    run_ = min(last_run_, run_ + (kLoop.step_cols() >> Dequantizer<T>::kRunLog2 << turns_log2_));
    load_scales();
    if constexpr (kByMma) {
      add_by_mma(sums[0], stage, scales);
    } else {
      add_by_wgmma(sums, stage, vectors, scales);
    }
  }

  // The first warp of each band gets the others' sums, by way of the table's memory.
  static LOWRANK_DEVICE void join_turns(const StagedParams& params, Sums& sums) {
    // If any warp takes turns, the last one does.
    if (WarpTurns(params.tiling, kGemmWarps - 1, kByMma).count_log2 == 0) return;
    const WarpTurns turns = turns_of(params.tiling);
    auto* place = shared_at<uint4>(params.quantized.table_offset) + thread_id();
    gemm_barrier();
    if (turns.own > 0) {
#pragma unroll
      for (int octet = 0; octet < kLoop.vectors / kOctet; ++octet)
        place[octet * kGemmThreads] = pack(sums[octet]);
    }
    gemm_barrier();
#pragma unroll 1
    for (int turn = 1; turns.own == 0 && turn < 1 << turns.count_log2; ++turn) {
      place += turns.distance * kWarpSize;
#pragma unroll
      for (int octet = 0; octet < kLoop.vectors / kOctet; ++octet)
        add_chunk(sums[octet], place[octet * kGemmThreads]);
    }
  }

 private:
  static constexpr int kPanels = kLoop.step_cols() / kLoop.panel_cols();
  static constexpr bool kByMma = kLoop.vectors == kOctet;
  // These bits of a place lead to the quad's other row.
  static constexpr int kOtherRow = kCacheLineBytes | kChunkBytes;
  // With more sums, the registers hold only one panel.
  static constexpr bool kOverlaps = kLoop.vectors <= 32;

  static LOWRANK_DEVICE WarpTurns turns_of(const TmaTiling& tiling) {
    return {tiling, TmaMainloop<kLoop>::first_thread_of_warp() >> floor_log2(kWarpSize), kByMma};
  }

  LOWRANK_DEVICE void load_scales() {
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = dequantizer_.load_scale(run_ + i * to_other_row_);
  }

  // Each of two rows' scales, in both halves of a register.
  static LOWRANK_DEVICE std::array<uint32_t, 2> doubled(uint32_t scales) {
    return {__byte_perm(scales, 0, 0x1010), __byte_perm(scales, 0, 0x3232)};
  }

  // mma allows any order of the columns, so lane i takes all of panel i, and no code is read twice.
  // Each lane goes through its panel's quarters in another order, which keeps their banks apart.
  LOWRANK_DEVICE void add_by_mma(float (&sums)[4], const char* stage, uint32_t scales) const {
    const auto own = doubled(scales);
    const int panel = lane_in_quad();
    const int codes_at = first_ ^ (4 * panel + panel) * int{sizeof(uint2)};
    const int x_at =
        (panel * kOctet + quad_id()) * kCacheLineBytes + (2 * panel ^ quad_id()) * kChunkBytes;
    float others[4] = {};  // So that no mma waits for the one before it.
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int at = codes_at ^ quarter * int{sizeof(uint2)};
      const uint2 rows[] = {*reinterpret_cast<const uint2*>(stage + at),
                            *reinterpret_cast<const uint2*>(stage + (at ^ kOtherRow))};
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const uint4 x =
            *reinterpret_cast<const uint4*>(stage + (x_at ^ (2 * quarter + word) * kChunkBytes));
        const auto pair = [&](int row, int byte) {
          return dequantizer_.pair(word == 0 ? rows[row].x : rows[row].y,
                                   dequantizer_.selector(byte), own[row]);
        };
        ptx::mma<T>(sums, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, x.x, x.y);
        ptx::mma<T>(others, {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)}, x.z, x.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += others[i];
  }

  // wgmma fixes the order of the columns, so the lanes of a quad read the same chunks, and share
  // their scales:
  //
  //   chunk:   [ word 0 | word 1 | word 2 | word 3 ]     Two words are one wgmma's 16 columns.
  //   word:    [ byte 0 | byte 1 | byte 2 | byte 3 ]     Lane i of the quad takes byte i.
  LOWRANK_DEVICE void add_by_wgmma(Sums& sums, const char* stage, uint32_t vectors,
                                   uint32_t scales) const {
    const int panel_chunks = tiling_.tile_vectors * kCacheLineBytes / kChunkBytes;
    uint4 held[2][4];
    read(stage, 0, scales, held[0]);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto read_next = [&] {
        if (panel + 1 < kPanels) read(stage, panel + 1, scales, held[(panel + 1) % 2]);
      };
      for (uint4& rows : held[panel % 2]) ptx::finish_before_wgmma(rows);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::wgmma<T>(sums, held[panel % 2][i], vectors + panel * panel_chunks + 2 * i);
      if constexpr (kOverlaps) {
        ptx::wgmma_commit_and_wait(sums, read_next);
      } else {
        ptx::wgmma_commit_and_wait(sums);
        read_next();
      }
    }
  }

  LOWRANK_DEVICE void read(const char* stage, int panel, uint32_t scales, uint4 (&held)[4]) const {
    const uint32_t both = __shfl_sync(kWholeWarp, scales, lane_id() / 4 * 4 + panel);
    const auto own = doubled(both);
    const uint32_t selector = dequantizer_.selector(lane_in_quad());
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (!kOverlaps) ptx::hold_back_reads();
      const int at = first_ ^ (2 * panel + chunk) * kChunkBytes;
      const uint4 first = *reinterpret_cast<const uint4*>(stage + at);
      const uint4 second = *reinterpret_cast<const uint4*>(stage + (at ^ kOtherRow));
      const auto pair = [&](uint32_t word, int row) {
        return dequantizer_.pair(word, selector, own[row]);
      };
      held[2 * chunk] = {pair(first.x, 0), pair(second.x, 1), pair(first.y, 0), pair(second.y, 1)};
      held[2 * chunk + 1] = {pair(first.z, 0), pair(second.z, 1), pair(first.w, 0),
                             pair(second.w, 1)};
    }
  }

  const TmaTiling& tiling_;
  const Dequantizer<T> dequantizer_;
  int turns_log2_;
  int skipped_;  // The stages before this warp's next.
  // These are of the row that the quad takes first. The other differs in the lowest bit.
  uint32_t run_;
  uint32_t last_run_;
  uint32_t to_other_row_;
  int first_;  // Where that row's first chunk lies in a stage.
  LoadedScale scales_[2];
};

}  // namespace lowrank::layer
