// Where a thread's totals go: to T in the down phase, and through the epilogue to Y in the up
// phase.
#pragma once

#include "lowrank/kernels/wide/norm.cuh"

namespace lowrank::wide {

// Where an element of T lies. TF32's wgmma has a lane's two columns in neighbouring chunks.
template <class F>
LOWRANK_DEVICE char* place_in_t(char* t, int vectors, unsigned rank, unsigned vector) {
  const unsigned byte = std::is_same_v<F, BFloat16>
                            ? 2 * rank
                            : rank / 8 * 32 + rank % 8 / 2 * 4 + rank % 2 * kChunkBytes;
  const int64_t line = times(byte / kCacheLineBytes, vectors) + vector;
  return t + line * kCacheLineBytes + (byte % kCacheLineBytes ^ vector % 8 * kChunkBytes);
}

template <class F>
class DownStore {
 public:
  // It also pads T with zeros, for which the blocks share the vectors.
  LOWRANK_DEVICE DownStore(const Params& params, const TmaTile& tile, const ThreadOutput& own)
      : params_(params), own_(own) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      to_[i] = place_of(own.row, own.vector + i);
      ptx::pin(to_[i]);
    }
    if (LOWRANK_RARELY(params.nonlinearity.is_present))
      RankOperands::prefetch(params.nonlinearity, own.row);
    ptx::griddepcontrol_wait();
    const int rank = round_up(params.tiling.rows, 2) + 2 * thread_id();
#pragma unroll 1
    for (int slot = blockIdx.x; slot < tile.vectors && rank < params.padded_rank; slot += gridDim.x)
      put(place_of(rank, tile.first_vector + slot), 0, 0);
    ptx::converge_warp();
  }

  template <int kOctets>
  LOWRANK_DEVICE void operator()(float (&sums)[kOctets][4]) const {
    const int ranks = params_.tiling.rows - own_.row;
    if (LOWRANK_RARELY(params_.nonlinearity.is_present)) apply_nonlinearity(sums, ranks);
    own_.for_each<0, kOctets>([&](int number, int i) {
      put(to_[i] + static_cast<unsigned>(number * own_.step * kCacheLineBytes), sums[number][i],
          ranks > 1 ? sums[number][2 + i] : 0);
    });
    const Matrix& saved = params_.result;
    if (!LOWRANK_RARELY(saved.data != nullptr)) return;
    Saved<F>* const first =
        static_cast<Saved<F>*>(saved.data) + BatchCoord{}.offset(saved, own_.row, own_.vector);
    own_.for_each<0, kOctets>([&](int number, int i) {
      Saved<F>* to = first + times(number * own_.step + i, saved.col_stride);
      *to = static_cast<Saved<F>>(sums[number][i]);
      if (ranks > 1) to[saved.row_stride] = static_cast<Saved<F>>(sums[number][2 + i]);
    });
  }

 private:
  LOWRANK_DEVICE char* place_of(unsigned even_rank, unsigned vector) const {
    return place_in_t<F>(params_.t, params_.tiling.vectors, even_rank & ~1U, vector);
  }

  // To the sums, or it leaves them for the next launch.
  template <int kOctets>
  LOWRANK_DEVICE void apply_nonlinearity(float (&sums)[kOctets][4], int ranks) const {
    if (params_.sums != nullptr) {
      return own_.for_each<0, kOctets>([&](int number, int i) {
        float* to = params_.sums +
                    times(own_.vector + number * own_.step + i, params_.tiling.rows) + own_.row;
        to[0] = sums[number][i];
        if (ranks > 1) to[1] = sums[number][2 + i];
      });
    }
    const Nonlinearity& function = params_.nonlinearity;
    RankOperands operands[2];
    RankOperands::load(function, {own_.row, ranks > 1 ? own_.row + 1 : own_.row}, operands);
#pragma unroll
    for (int number = 0; number < (kOctets * kOctet <= kMaxNonlinearVectors ? kOctets : 0);
         ++number) {
      if (number * own_.step >= params_.tiling.tile_vectors) break;
      float (&four)[4] = sums[number];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = operands[i / 2].before_norm(function, four[i]);
      if (has_norm(function)) {
        leave_squares(params_.squares, own_, number, four, ranks);
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] *= operands[i / 2].weight;
      }
      activate(function.activation, four);
    }
  }

  static LOWRANK_DEVICE void put(char* to, float first, float second) {
    if constexpr (std::is_same_v<F, BFloat16>) {
      ptx::st_global(to, narrow_pair<F>(first, second));
    } else {
      ptx::st_global(to, __float_as_uint(ptx::cvt_tf32(first)));
      ptx::st_global(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(to) ^ kChunkBytes),
                     __float_as_uint(ptx::cvt_tf32(second)));
    }
  }

  const Params& params_;
  const ThreadOutput& own_;
  char* to_[2];
};

template <class Y>
class UpStore {
 public:
  LOWRANK_DEVICE UpStore(const Params& params, const TmaTile& /*tile*/, const ThreadOutput& own)
      : params_(params),
        own_(own),
        scale_{scale_of<Y>(params.epilogue, 0)},
        terms_(params.epilogue, own.row),
        to_(static_cast<Y*>(params.result.data) +
            BatchCoord{}.offset(params.result, own.row, own.vector)) {
    ptx::pin(to_);
  }

  template <int kOctets>
  LOWRANK_DEVICE void operator()(const float (&sums)[kOctets][4]) const {
    if (LOWRANK_RARELY(params_.epilogue.add.data != nullptr)) return store_with_add<0>(sums);
    own_.for_each<0, kOctets>([&](int number, int i) { store(sums, number, i, 0); });
  }

 private:
  // The loads of a few pairs are in flight together.
  template <int kFirst, int kOctets>
  LOWRANK_DEVICE void store_with_add(const float (&sums)[kOctets][4]) const {
    constexpr int kEnd = kFirst + 4;
    const Matrix& add = params_.epilogue.add;
    const Y* from =
        static_cast<const Y*>(add.data) + BatchCoord{}.offset(add, own_.row, own_.vector);
    uint32_t added[kEnd - kFirst][2];
    own_.for_each<kFirst, kEnd>([&](int number, int i) {
      added[number - kFirst][i] =
          load_coherent<uint32_t>(from + times(number * own_.step + i, add.col_stride), 0);
    });
    own_.for_each<kFirst, kEnd>(
        [&](int number, int i) { store(sums, number, i, added[number - kFirst][i]); });
    if constexpr (kEnd < kOctets) store_with_add<kEnd>(sums);
  }

  LOWRANK_DEVICE void store(const float (*sums)[4], int number, int i, uint32_t added) const {
    float values[] = {sums[number][i], sums[number][2 + i]};
    terms_.apply(scale_, uint4{added}, values);
    ptx::st_global(to_ + times(number * own_.step + i, params_.result.col_stride),
                   narrow_pair<Y>(values[0], values[1]));
  }

  const Params& params_;
  const ThreadOutput& own_;
  Scale<float> scale_;
  FragmentTerms<Y, 2> terms_;
  Y* to_;
};

}  // namespace lowrank::wide
