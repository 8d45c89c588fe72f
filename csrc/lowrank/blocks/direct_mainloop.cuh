// Loads go straight to registers, so the warps of a block never wait for each other. It is the
// quicker mainloop while few warps need the same bytes, and the only one for any layout.
#pragma once

#include "lowrank/blocks/gemm.cuh"

namespace lowrank {

// A lane has up to kInFlight chunks on their way.
template <int kInFlight, class F, class X, WarpShape kWarp>
class DirectMainloop {
  using Gemm = TileGemm<F, X, kWarp>;

 public:
  template <PieceLoader Matrix, PieceLoader Vectors>
  static LOWRANK_DEVICE void run(Gemm& gemm, int cols, const Matrix& matrix, const Vectors& x) {
    const auto [top, first_slot, part] = gemm.place();
    // A warp of one octet always has vectors, and leaving out its test saves a register.
    if (top >= gemm.rows || (kOctets > 1 && first_slot >= gemm.vectors)) return;
    const int stride = kRoundCols << gemm.tiling.col_warps_log2;
    int col = part * kRoundCols;
    if (!LOWRANK_RARELY(!matrix.is_aligned() || !x.is_aligned())) {
      const char* rows[kRows];
      const char* vectors[kOctets];
      const int own = col + fresh_thread_id() % 4 * kLaneCols;
      find_rows(matrix, top, gemm.rows, rows, own * sizeof(F));
      find_rows(x, first_slot, gemm.vectors, vectors, own * sizeof(X));
#pragma unroll 1
      for (; col + kRoundCols <= cols; col += stride) {
#pragma unroll
        for (int at = 0; at < kRoundCols; at += kSteps * kStepCols) {
          Piece<F> row_pieces[kSteps][kRows];
          Piece<X> vector_pieces[kSteps][kOctets];
          load_steps(matrix, rows, at, row_pieces);
          load_steps(x, vectors, at, vector_pieces);
#pragma unroll
          for (int step = 0; step < kSteps; ++step)
            gemm.multiply(row_pieces[step], vector_pieces[step]);
        }
        for (const char*& row : rows) row += stride * sizeof(F);
        for (const char*& vector : vectors) vector += stride * sizeof(X);
      }
    }
#pragma unroll 1
    while (LOWRANK_RARELY(col < cols)) {
      const WarpPlace own = gemm.place();
      const int own_col = col + fresh_thread_id() % 4 * kLaneCols;
      const char* rows[kRows];
      Piece<F> row_pieces[kRows];
      find_rows(matrix, own.top, gemm.rows, rows);
      matrix.template load_any<kRows>(rows, own_col, cols, row_pieces);
      const char* vectors[kOctets];
      Piece<X> vector_pieces[kOctets];
      find_rows(x, own.first_slot, gemm.vectors, vectors);
      x.template load_any<kOctets>(vectors, own_col, cols, vector_pieces);
      gemm.multiply(row_pieces, vector_pieces);
      col += kStepCols;
      if (col % kRoundCols == 0) col += stride - kRoundCols;
    }
  }

 private:
  static constexpr int kRows = Gemm::kRows;
  static constexpr int kOctets = Gemm::kOctets;
  // The loads of kSteps steps are issued together. A round is at least a cache line, so that its
  // first step brings the second's columns to L2.
  static constexpr int kStepChunks = kRows * Piece<F>::kChunks + kOctets * Piece<X>::kChunks;
  static constexpr int kSteps = 1 << floor_log2(std::max(1, kInFlight / kStepChunks));
  static constexpr int kRoundCols = std::max(2, kSteps) * kStepCols;

  // Rows past the last repeat it, and their sums are dropped.
  template <class Loader, int kCount>
  static LOWRANK_DEVICE void find_rows(const Loader& loader, int first, int end,
                                       const char* (&rows)[kCount], size_t offset = 0) {
    const int own = first + fresh_thread_id() % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = loader.row_at(min(own + 8 * i, end - 1)) + offset;
  }

  template <class Loader, class T, int kCount>
  static LOWRANK_DEVICE void load_steps(const Loader& loader, const char* const* rows, int col,
                                        Piece<T> (&pieces)[kSteps][kCount]) {
#pragma unroll
    for (int i = 0; i < kCount * kSteps; ++i) {
      pieces[i % kSteps][i / kSteps] =
          loader.load_aligned(rows[i / kSteps], col + i % kSteps * kStepCols);
    }
  }
};

template <int kInFlight, class F, class X, WarpShape kWarp>
LOWRANK_DEVICE void run_direct(TileGemm<F, X, kWarp>& gemm, int cols, const auto& matrix,
                               const auto& x) {
  DirectMainloop<kInFlight, F, X, kWarp>::run(gemm, cols, matrix, x);
}

}  // namespace lowrank
