#include "case.h"

#include <gtest/gtest.h>

#include "lowrank/core/dropout_mask.h"
#include "stale_memory.h"

namespace lowrank::testing {

constexpr int64_t kSeed = -12345;
constexpr int kGuardBytes = 4096;

double dropout_factor(const Dropout& dropout, int64_t seed, int64_t element) {
  if (dropout.seed == nullptr) return 1;
  const auto bits = dropout_bits(seed, element / kDrawElements);
  return is_kept(bits, element % kDrawElements, dropout.threshold) ? dropout.scale : 0;
}

Case::Case(Draw& draw, const Sizes& sizes) : draw_(draw), sizes_(sizes), tidy_(draw.one_in(2)) {
  type_ = sizes.half ? draw.half_type() : draw.type();
  factor_type_ = is_half(type_) && sizes.batch == 1 && draw.one_in(3) ? DType::kFloat32 : type_;
  problem_ = {.k = sizes.k, .m = sizes.m, .vectors = sizes.vectors, .batch = {1, sizes.batch}};
  const int count = sizes.pairs == Pairs::kNone ? sizes.batch
                    : sizes.count > 0           ? sizes.count
                                                : draw.size(sizes.weight ? 32 : 40);
  draw_factors(count);
  if (sizes.pairs != Pairs::kNone) draw_index(count);
  if (sizes.pairs == Pairs::kStack && draw.one_in(3)) draw_true_ranks(count);
  if (sizes.quantized) codes_.emplace(draw, problem_.n, sizes.m, sizes.m % 32 == 0);
  if (sizes.nonlinear)
    problem_.nonlinearity = nonlinearity_.emplace(draw, sizes.k, type_).function();
  if (sizes.weight && (!codes_ || sizes.m % 32 == 0)) {
    const int padding = round_up(sizes.m, 8) - sizes.m + 8 * draw.between(0, 1);
    const Arrangement lines{sizes.column_major_weight, 1, sizes.column_major_weight ? 0 : padding};
    if (!codes_) weight_ = filled(type_, 1, problem_.n, sizes.m, lines);
    x_ = filled(type_, 1, sizes.m, sizes.vectors, Arrangement{true, 1, padding});
  } else if (sizes.drops || sizes.aligned) {
    x_ = filled(type_, 1, sizes.m, sizes.vectors, Arrangement{true});
  } else {
    x_ = filled(type_, sizes.batch, sizes.m, sizes.vectors);
  }
  if (sizes.drops) {
    seed_memory_ = upload(&kSeed, sizeof kSeed);
    problem_.dropout = {static_cast<const int64_t*>(seed_memory_.get()), 0.25F};
  }
  problem_.x = x_.view();
  problem_.weight = codes_ ? codes_->view(type_) : weight_.view();
  if (codes_) problem_.quantization = codes_->format();
  draw_terms();
  y_layout_ = result_arrangement();
  y_layout_.guard = kGuardBytes / size_of(type_);
  saves_ = sizes.k > 0 && sizes.slices == 0 && !sizes.nonlinear && (draw.one_in(3) || sizes.n == 0);
  saves_ |= sizes.in_gemm;
  renew_outputs();
}

std::vector<char> Case::run(const AnyPlan& plan, const Device& device, Schedule schedule) {
  const auto launch_plan = [&](const Problem& problem, const Context& context) {
    launch(problem, shape(), plan, context);
  };
  return run(launch_plan, lowrank::workspace_bytes(plan), device, schedule);
}

std::vector<char> Case::run(const Launch& launch, int64_t workspace_bytes, const Device& device,
                            Schedule schedule) {
  renew_outputs();
  const bool eager = schedule == Schedule::kCooperative;
  const int64_t guard = eager ? kGuardBytes : 0;
  const std::vector<char> nan(workspace_bytes + 2 * guard, '\xff');
  const auto memory = upload(nan.data(), nan.size());
  char* const workspace = static_cast<char*>(memory.get()) + guard;
  fill_shared_memory_with_nan(device);
  launch(problem_, {device, schedule, nullptr, workspace, eager});
  for (const char* start : {workspace - guard, workspace + workspace_bytes}) {
    std::vector<char> band(guard);
    check_cuda(cudaMemcpy(band.data(), start, guard, cudaMemcpyDeviceToHost));
    EXPECT_EQ(std::ranges::count(band, '\xff'), guard) << "a write beside the workspace";
  }
  y_.fetch();
  if (saves_) saved_.fetch();
  return y_.bytes();
}

void Case::verify(const AnyPlan& plan) const {
  ASSERT_TRUE(y_.surroundings_intact());
  ASSERT_TRUE(!saves_ || saved_.surroundings_intact());
  for (int i = 0; i < sizes_.batch * sizes_.vectors && !::testing::Test::HasFailure(); ++i) {
    verify_vector(i / sizes_.vectors, i % sizes_.vectors, unit_of(plan));
  }
}

Arrangement Case::arrangement() {
  if (tidy_) return {draw_.one_in(2)};
  return {draw_.one_in(2), draw_.one_in(16) ? 2 : 1, draw_.one_in(2) ? draw_.between(1, 8) : 0,
          draw_.one_in(2) ? draw_.between(1, 7) : 0};
}

Arrangement Case::result_arrangement() {
  return sizes_.aligned_result ? Arrangement{true, 1, 8 * draw_.between(0, 1)} : arrangement();
}

DeviceMatrix Case::filled(DType type, int64_t batch, int64_t rows, int64_t cols,
                          std::optional<Arrangement> how) {
  DeviceMatrix matrix(type, batch, rows, cols, how.value_or(arrangement()));
  matrix.randomize(draw_.random);
  return matrix;
}

void Case::draw_factors(int count) {
  const bool list = sizes_.pairs == Pairs::kList;
  const bool alike = !draw_.one_in(5);
  const auto layout = [&] {
    return sizes_.aligned ? Arrangement{} : alike ? std::optional(arrangement()) : std::nullopt;
  };
  const auto b_layout = layout();
  const auto a_layout = layout();
  const int entries = list ? count : std::max(1, sizes_.slices);
  const int largest = draw_.between(0, entries - 1);
  for (int i = 0; i < entries; ++i) {
    const bool is_hole = i != largest && draw_.one_in(4);
    const int rank =
        is_hole ? 0
        : i == largest || draw_.one_in(2)
            ? sizes_.k
            : std::min(sizes_.k, round_up(draw_.between(1, sizes_.k), sizes_.aligned ? 8 : 1));
    const int rows = list || i == 0 || sizes_.summed
                         ? sizes_.n
                         : round_up(draw_.size(sizes_.n), sizes_.aligned_result ? 8 : 1);
    // A hole's strides have nothing to do with the others'.
    const Factors& own = factors_.emplace_back(Factors{
        filled(factor_type_, list ? 1 : count, rows, rank, is_hole ? std::nullopt : a_layout),
        filled(factor_type_, list ? 1 : count, rank, sizes_.m, is_hole ? std::nullopt : b_layout),
        rows, rank});
    const Matrix& a = own.a.view();
    const Matrix& b = own.b.view();
    if (i == 0) problem_.factor = {b, a};
    if (i == 0 || (!list && !sizes_.summed)) problem_.n += rows;
    const Pair pair{{{{b.data, b.row_stride, b.col_stride}, {a.data, a.row_stride, a.col_stride}}},
                    list || sizes_.summed ? 1 + i % 3 * 0.5 : 1,
                    rank};
    if (list) list_.push_back(pair);
    if (sizes_.slices > 0) slices_.push_back({pair, {b.batch_stride[1], a.batch_stride[1]}, rows});
  }
  problem_.list = list_;
  problem_.slices = slices_;
  problem_.sums_slices = sizes_.summed;
}

void Case::draw_index(int count) {
  const int repeat = draw_.one_in(3) ? draw_.between(2, 80) : 1;
  for (int i = 0; i < sizes_.vectors; i += repeat) {
    index_.push_back(draw_.one_in(20) ? draw_.between(-2, 1) * count
                                      : draw_.between(-1, count - 1));
  }
  index_memory_ = upload(index_.data(), index_.size() * sizeof(int64_t));
  // The low halves are the same index in 32 bits.
  const bool wide = draw_.one_in(2);
  problem_.index = {index_memory_.get(), wide ? 1 : 2, repeat, count, wide};
}

// The factors are not zero past those ranks, so a kernel that read on would be wrong.
void Case::draw_true_ranks(int count) {
  ranks_.resize(factors_.size() * count);
  std::ranges::generate(ranks_, [&] { return draw_.between(-1, sizes_.k + 2); });
  ranks_memory_ = upload(ranks_.data(), ranks_.size() * sizeof(int32_t));
  problem_.ranks = {static_cast<const int32_t*>(ranks_memory_.get()), count, 1};
}

void Case::draw_terms() {
  const int64_t n = problem_.n;
  const bool as_matmul =
      sizes_.pairs == Pairs::kNone && !sizes_.half && !sizes_.weight && !sizes_.nonlinear;
  if (draw_.one_in(3) && !sizes_.in_gemm)
    add_ = filled(type_, sizes_.batch, n, sizes_.vectors, result_arrangement());
  if (draw_.one_in(3)) bias_ = filled(draw_.one_in(2) ? type_ : factor_type_, 1, n, 1);
  if (draw_.one_in(3)) problem_.scale = 0.75;
  if (draw_.one_in(3)) {
    scales_ = filled(draw_.type(), 1, std::max<int64_t>(1, problem_.index.pairs), 1);
  }
  if (as_matmul && draw_.one_in(3)) middle_ = filled(factor_type_, sizes_.batch, sizes_.k, 1);
  if (as_matmul && n == sizes_.m) {
    diagonal_ = filled(type_, sizes_.batch, n, 1);
    problem_.shift = 0.5;
  }
  problem_.add = add_.view();
  problem_.bias = bias_.view();
  problem_.scales = scales_.view();
  problem_.middle = middle_.view();
  problem_.diagonal = diagonal_.view();
}

void Case::renew_outputs() {
  y_ = DeviceMatrix(type_, sizes_.batch, problem_.n, sizes_.vectors, y_layout_);
  problem_.y = y_.view();
  if (!saves_) return;
  problem_.saved.data = this;  // Or else it would have no rows.
  saved_ = DeviceMatrix(traits_of(factor_type_).saved, sizes_.batch, problem_.saved_rows(),
                        sizes_.vectors, {.column_major = true, .guard = y_layout_.guard});
  problem_.saved = saved_.view();
}

void Case::verify_vector(int problem, int vector, double unit) const {
  const bool indexed = sizes_.pairs != Pairs::kNone;
  const int64_t pair = indexed ? index_[vector / problem_.index.repeat] : problem;
  if (indexed && (pair < -1 || pair >= problem_.index.pairs)) {
    for (int row = 0; row < problem_.n; ++row) ASSERT_TRUE(std::isnan(y_.at(0, row, vector)));
    return;
  }
  std::vector<Sum> sums(problem_.n);
  if (!list_.empty()) project(problem, vector, pair, std::max<int64_t>(0, pair), 0, 0, unit, sums);
  for (int entry = 0, top = 0, rank = 0; list_.empty() && entry < std::ssize(factors_); ++entry) {
    project(problem, vector, pair, entry, top, rank, unit, sums);
    rank += factors_[entry].rank;
    if (!sizes_.summed) top += factors_[entry].rows;
  }

  const double epsilon = traits_of(type_).epsilon;
  for (int row = 0; row < problem_.n; ++row) {
    Sum base;
    for (int j = 0; sizes_.weight && j < sizes_.m; ++j) {
      const double term =
          (codes_ ? codes_->at(row, j) : weight_.at(0, row, j)) * x_.at(0, j, vector);
      base.take(term, term);
    }
    Sum& sum = sums[row];
    sum.take(base.value, base.size);
    const double diagonal = diagonal_ ? diagonal_.at(problem, row) + problem_.shift : 0;
    for (const double term :
         {add_ ? add_.at(problem, row, vector) : 0, bias_ ? bias_.at(0, row) : 0,
          diagonal_ ? diagonal * x_.at(problem, row, vector) : 0}) {
      sum.take(term, term);
    }
    const double least = type_ == DType::kFloat16 ? 0x1p-24 : 0;
    // A code's value, its scale and their product are each rounded. Those errors mostly cancel.
    const double decoding = !codes_ ? 0
                                    : std::max(epsilon, traits_of(DType::kFloat32).epsilon) *
                                          base.size * std::min(1.5, 8 / std::sqrt(sizes_.m));
    ASSERT_NEAR(y_.at(problem, row, vector), sum.value,
                8 * unit * sum.size + epsilon * sum.last_size + decoding + least)
        << "problem " << problem << ", row " << row << ", vector " << vector;
  }
}

// The relative error of a product. Two bfloat16 limbs stand for a float32 factor beside
// half-precision vectors, but at a small rank three families keep only one beside bfloat16 vectors.
double Case::unit_of(const AnyPlan& plan) const {
  if (factor_type_ == type_) return traits_of(traits_of(type_).accumulator).epsilon;
  const bool rounds =
      std::holds_alternative<PlanOf<thin::Family>>(plan) ||
      std::holds_alternative<PlanOf<few_rows::Family>>(plan) ||
      (std::holds_alternative<PlanOf<many_rows::Family>>(plan) && shape().k <= kMaxSmallRank);
  return rounds && type_ == DType::kBFloat16 ? 0x1p-10 : 0x1p-18;
}

// Adds the product of that entry of factors_ to the sums from `top` on.
void Case::project(int problem, int vector, int64_t pair, size_t entry, int top, int first_rank,
                   double unit, std::vector<Sum>& sums) const {
  const Factors& own = factors_[entry];
  int rank = pair < 0 ? 0 : own.rank;
  if (pair >= 0 && !ranks_.empty())
    rank = std::min(rank, round_up(std::max(0, ranks_[entry * problem_.index.pairs + pair]), 8));
  const int64_t matrix = list_.empty() ? pair : 0;
  double scale = problem_.scale * (!list_.empty()     ? list_[entry].scale
                                   : !slices_.empty() ? slices_[entry].pair.scale
                                                      : 1);
  if (scales_ && pair >= 0) scale *= scales_.at(0, index_.empty() ? 0 : pair);

  std::vector<double> x(sizes_.m);
  for (int j = 0; j < sizes_.m; ++j) {
    x[j] = x_.at(problem, j, vector) *
           dropout_factor(problem_.dropout, kSeed, int64_t{vector} * sizes_.m + j);
  }
  std::vector<double> t(sizes_.k);
  std::vector<double> t_size(sizes_.k);
  for (int i = 0; i < rank; ++i) {
    for (int j = 0; j < sizes_.m; ++j) {
      const double term = own.b.at(matrix, i, j) * x[j] * (middle_ ? middle_.at(problem, i) : 1);
      t[i] += term;
      t_size[i] += std::abs(term);
    }
  }
  for (int i = 0; saves_ && i < (slices_.empty() ? sizes_.k : own.rank); ++i) {
    ASSERT_NEAR(saved_.at(problem, first_rank + i, vector), t[i],
                8 * std::max(unit, traits_of(factor_type_).epsilon) * t_size[i]);
  }
  if (nonlinearity_) nonlinearity_->apply(t, t_size);
  for (int row = 0; row < own.rows; ++row) {
    for (int i = 0; i < rank; ++i) {
      const double up = scale * own.a.at(matrix, row, i);
      sums[top + row].take(up * t[i], up * t_size[i]);
    }
  }
}

}  // namespace lowrank::testing
