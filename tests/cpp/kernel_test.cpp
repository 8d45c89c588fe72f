// The kernels against a float64 reference, under random plans: on a GPU, and in the emulator.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "device_matrix.h"
#include "draw.h"
#include "lowrank/choice.h"
#include "lowrank/describe.h"
#include "lowrank/launch.h"

namespace lowrank::testing {
namespace {

enum class Pairs : uint8_t { kNone, kStack, kList };

struct Sizes {
  int n;
  int k;
  int m;
  int vectors = 1;
  int batch = 1;
  Pairs pairs = Pairs::kNone;
};

double epsilon(DType type) {
  constexpr std::array kEpsilons{0x1p-23, 0x1p-7, 0x1p-10, 0x1p-52};
  return kEpsilons.at(static_cast<size_t>(type));
}

// A problem with random layouts, types and epilogue.
class Case {
 public:
  Case(Draw& draw, const Sizes& sizes) : draw_(draw), sizes_(sizes), tidy_(draw.one_in(2)) {
    factor_type_ = draw.type();
    const bool mixed = factor_type_ == DType::kFloat32 && sizes.batch == 1 && draw.one_in(3);
    type_ = mixed ? static_cast<DType>(draw.between(1, 2)) : factor_type_;
    const auto [n, k, m, vectors, batch, pairs] = sizes;
    problem_ = {n, k, m, vectors, {1, batch}};
    draw_factors();
    x_ = filled(type_, batch, m, vectors);
    if (draw.one_in(3)) add_ = filled(type_, batch, n, vectors);
    if (draw.one_in(3)) bias_ = filled(type_, 1, n, 1);
    if (draw.one_in(3)) problem_.scale = 0.75;
    if (draw.one_in(3))
      scales_ = filled(draw.type(), 1, std::max<int64_t>(1, problem_.index.pairs), 1);
    if (pairs == Pairs::kNone && draw.one_in(3)) middle_ = filled(factor_type_, batch, k, 1);
    if (pairs == Pairs::kNone && n == m) diagonal_ = filled(type_, batch, n, 1);
    if (diagonal_) problem_.shift = 0.5;
    y_layout_ = arrangement();
    keep_ = draw.one_in(3);
    problem_.x = x_.view();
    problem_.add = add_.view();
    problem_.bias = bias_.view();
    problem_.scales = scales_.view();
    problem_.middle = middle_.view();
    problem_.diagonal = diagonal_.view();
    renew_outputs();
  }

  Shape shape() const { return shape_of(problem_); }

  std::vector<char> run(const Plan& plan, const Device& device, Schedule schedule) {
    renew_outputs();
    const std::vector<char> poison(plan.scratch_bytes, '\xff');
    const auto scratch = upload(poison.data(), poison.size());
    check(launch(problem_, shape(), plan, {device, schedule, nullptr, scratch.get()}));
    y_.fetch();
    if (keep_) kept_.fetch();
    return y_.bytes();
  }

  void verify() const {
    ASSERT_TRUE(y_.surroundings_intact());
    for (int i = 0; i < sizes_.batch * sizes_.vectors && !::testing::Test::HasFailure(); ++i) {
      verify_vector(i / sizes_.vectors, i % sizes_.vectors);
    }
  }

 private:
  Arrangement arrangement() {
    if (tidy_) return {draw_.one_in(2)};
    return {draw_.one_in(2), draw_.one_in(16) ? 2 : 1, draw_.one_in(2) ? draw_.between(1, 8) : 0,
            draw_.one_in(2) ? draw_.between(1, 7) : 0};
  }

  DeviceMatrix filled(DType type, int64_t batch, int64_t rows, int64_t cols,
                      std::optional<Arrangement> how = std::nullopt) {
    DeviceMatrix matrix(type, batch, rows, cols, how.value_or(arrangement()));
    matrix.randomize(draw_.random);
    return matrix;
  }

  void draw_factors() {
    const int count = sizes_.pairs == Pairs::kNone ? sizes_.batch : draw_.size(40);
    const bool list = sizes_.pairs == Pairs::kList;
    // Most lists lie one way. The rest go to the generic kernel.
    const bool alike = !draw_.one_in(5);
    const auto b_layout = alike ? std::optional(arrangement()) : std::nullopt;
    const auto a_layout = alike ? std::optional(arrangement()) : std::nullopt;
    for (int i = 0; i < (list ? count : 1); ++i) {
      const int rank = i == 0 || draw_.one_in(2) ? sizes_.k : draw_.between(0, sizes_.k);
      const Matrix b =
          b_.emplace_back(filled(factor_type_, list ? 1 : count, rank, sizes_.m, b_layout)).view();
      const Matrix a =
          a_.emplace_back(filled(factor_type_, list ? 1 : count, sizes_.n, rank, a_layout)).view();
      if (i == 0) problem_.factor = {b, a};
      if (!list) break;
      list_.push_back(
          {{{{b.data, b.row_stride, b.col_stride}, {a.data, a.row_stride, a.col_stride}}},
           1 + i % 3 * 0.5,
           rank});
    }
    if (sizes_.pairs == Pairs::kNone) return;
    const int repeat = draw_.one_in(3) ? draw_.between(2, 40) : 1;
    for (int i = 0; i < sizes_.vectors; i += repeat) {
      index_.push_back(draw_.one_in(20) ? draw_.between(-2, 1) * count
                                        : draw_.between(-1, count - 1));
    }
    index_memory_ = upload(index_.data(), index_.size() * sizeof(int64_t));
    // The low halves are the same index in 32 bits.
    const bool wide = draw_.one_in(2);
    problem_.index = {index_memory_.get(), wide ? 1 : 2, repeat, count, wide};
    problem_.list = list_;
  }

  void renew_outputs() {
    y_ = DeviceMatrix(type_, sizes_.batch, sizes_.n, sizes_.vectors, y_layout_);
    problem_.y = y_.view();
    if (!keep_) return;
    const DType type = factor_type_ == DType::kFloat16 ? DType::kFloat32 : factor_type_;
    kept_ = DeviceMatrix(type, sizes_.batch, sizes_.k, sizes_.vectors, {true});
    problem_.kept = kept_.view();
  }

  void verify_vector(int problem, int vector) const {
    const bool indexed = sizes_.pairs != Pairs::kNone;
    const int64_t pair = indexed ? index_[vector / problem_.index.repeat] : problem;
    if (indexed && (pair < -1 || pair >= problem_.index.pairs)) {
      for (int row = 0; row < sizes_.n; ++row) ASSERT_TRUE(std::isnan(y_.at(0, row, vector)));
      return;
    }
    const bool listed = !list_.empty() && pair >= 0;
    const int64_t rank = pair < 0 ? 0 : listed ? list_[pair].rank : sizes_.k;
    const DeviceMatrix& a = a_[listed ? pair : 0];
    const DeviceMatrix& b = b_[listed ? pair : 0];
    const int64_t slice = listed ? 0 : pair;
    double scale = problem_.scale * (listed ? list_[pair].scale : 1);
    if (scales_ && pair >= 0) scale *= scales_.at(0, indexed ? pair : 0);

    std::vector<double> t(sizes_.k);
    std::vector<double> t_size(sizes_.k);
    for (int i = 0; i < rank; ++i) {
      for (int j = 0; j < sizes_.m; ++j) {
        const double term = b.at(slice, i, j) * x_.at(problem, j, vector);
        t[i] += middle_ ? term * middle_.at(problem, i) : term;
        t_size[i] += std::abs(middle_ ? term * middle_.at(problem, i) : term);
      }
    }
    for (int i = 0; keep_ && i < sizes_.k; ++i) {
      ASSERT_NEAR(kept_.at(problem, i, vector), t[i], 8 * epsilon(factor_type_) * t_size[i]);
    }
    for (int row = 0; row < sizes_.n; ++row) {
      double sum = 0;
      double sum_size = 0;   // Of all products: what the sums' rounding is relative to.
      double last_size = 0;  // Of the last phase's: what half-precision rounding is relative to.
      const auto take = [&](double term, double size) {
        sum += term;
        sum_size += std::abs(size);
        last_size += std::abs(term);
      };
      for (int i = 0; i < rank; ++i) {
        take(scale * a.at(slice, row, i) * t[i], scale * a.at(slice, row, i) * t_size[i]);
      }
      const double weight = diagonal_ ? diagonal_.at(problem, row) + problem_.shift : 0;
      for (const double term :
           {add_ ? add_.at(problem, row, vector) : 0, bias_ ? bias_.at(0, row) : 0,
            diagonal_ ? weight * x_.at(problem, row, vector) : 0}) {
        take(term, term);
      }
      const double result = y_.at(problem, row, vector);
      const double unit = epsilon(type_ == DType::kFloat64 ? type_ : DType::kFloat32);
      const double least = type_ == DType::kFloat16 ? 0x1p-24 : 0;
      ASSERT_NEAR(result, sum, 8 * unit * sum_size + epsilon(type_) * last_size + least)
          << "problem " << problem << ", row " << row << ", vector " << vector;
    }
  }

  Draw& draw_;
  Sizes sizes_;
  bool tidy_;
  bool keep_ = false;
  DType factor_type_;
  DType type_;
  Arrangement y_layout_;
  Problem problem_;
  std::vector<DeviceMatrix> a_, b_;
  DeviceMatrix x_, y_, add_, bias_, scales_, middle_, diagonal_, kept_;
  std::vector<Pair> list_;
  std::vector<int64_t> index_;
  std::shared_ptr<void> index_memory_;
};

class Kernels : public ::testing::Test {
 protected:
  void SetUp() override {
    const cudaError_t error = query_device(device_);
    if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver) {
      GTEST_SKIP() << "no GPU; lowrank_emulated_test runs the same cases on the CPU";
    }
    ASSERT_EQ(error, cudaSuccess);
  }

  // Runs the planner's own plan or a random one, under both schedules, which must give equal bits.
  template <class DrawSizes>
  void check_cases(unsigned seed, DrawSizes draw_sizes) {
    const char* wanted = std::getenv("LOWRANK_TEST_CASES");
    const int cases = wanted != nullptr ? std::stoi(wanted) : 60;
    for (int i = 0; i < cases && !HasFailure(); ++i) {
      Draw draw{std::mt19937(seed * 100000 + i)};
      Sizes sizes = draw_sizes(draw);
      if (draw.one_in(5)) sizes.n = sizes.m = std::min(sizes.n, sizes.m);
      Case problem(draw, sizes);
      const Shape shape = problem.shape();
      Plan plan = make_plan(shape, device_);
      if (plan.family == Family::kLibrary || draw.one_in(sizes.batch > 1 ? 3 : 1)) {
        plan = random_plan(draw, shape).value_or(plan);
      }
      if (plan.family == Family::kLibrary) continue;
      SCOPED_TRACE("case " + std::to_string(i) + "\n" +
                   describe(shape, plan, launches_of(shape, plan, device_, Schedule::kFused)));
      const std::vector<char> fused = problem.run(plan, device_, Schedule::kFused);
      problem.verify();
      EXPECT_TRUE(fused == problem.run(plan, device_, Schedule::kChained));
    }
  }

 private:
  std::optional<Plan> random_plan(Draw& draw, const Shape& shape) const {
    const std::vector<Menu> all = menus(shape, device_);
    for (int attempt = 0; attempt < 100 && !all.empty(); ++attempt) {
      if (const std::optional<Plan> plan = plan_of(shape, device_, draw.choice(all))) return *plan;
    }
    return std::nullopt;
  }

  Device device_;
};

TEST_F(Kernels, OneVector) {
  check_cases(1, [](Draw& d) { return Sizes{d.size(3000), d.size(300), d.size(3000)}; });
}

TEST_F(Kernels, OneLongVector) {
  check_cases(2, [](Draw& d) { return Sizes{d.size(40000), d.size(9), d.size(40000)}; });
}

TEST_F(Kernels, LargeRank) {
  check_cases(3, [](Draw& d) { return Sizes{d.size(40), d.size(14000), d.size(40), d.size(5)}; });
}

TEST_F(Kernels, SeveralVectors) {
  check_cases(4, [](Draw& d) { return Sizes{d.size(900), d.size(150), d.size(1500), d.size(40)}; });
}

TEST_F(Kernels, Batches) {
  check_cases(5, [](Draw& d) {
    return Sizes{d.size(40), d.size(20), d.size(40), d.size(12), 1 + d.size(150)};
  });
}

TEST_F(Kernels, IndexedStacks) {
  check_cases(6, [](Draw& d) {
    return Sizes{d.size(300), d.size(70), d.size(300), d.size(400), 1, Pairs::kStack};
  });
}

TEST_F(Kernels, IndexedLists) {
  check_cases(7, [](Draw& d) {
    return Sizes{d.size(300), d.size(70), d.size(300), d.size(400), 1, Pairs::kList};
  });
}

}  // namespace
}  // namespace lowrank::testing
