// The backward kernels and dropout, against float64 on the host.
#include "lowrank/kernels/backward/backward.h"

#include <algorithm>
#include <numeric>

#include "case.h"
#include "lowrank/api.h"
#include "on_device.h"
#include "stale_memory.h"

namespace lowrank::testing {
namespace {

// A sum, and that of its terms' magnitudes.
struct Exact {
  double value = 0;
  double size = 0;

  void add(double factor, const Exact& other) {
    value += factor * other.value;
    size += std::abs(factor) * other.size;
  }
  static Exact of(double value) { return {value, std::abs(value)}; }
};

class BackwardCase {
 public:
  // A case for the staged passes has one pair, many rows, and a t that TMA can read.
  BackwardCase(Draw& draw, bool staged) : draw_(draw) {
    const DType type = draw.half_type();
    const DType factors = draw.one_in(2) ? type : DType::kFloat32;
    problem_ = {.n = 8 * draw.size(70),
                .k = draw.size(64),
                .m = 8 * draw.size(70),
                .vectors = draw.size(400),
                .scale = 0.75};
    if (staged) {
      problem_.vectors += 32;
      if (draw.one_in(2)) problem_.k = draw.between(33, 64);
    } else if (draw.one_in(2)) {
      draw_index();
    }
    const auto [n, k, m, rows, pairs] =
        std::array{problem_.n, problem_.k, problem_.m, problem_.vectors, problem_.pairs};
    a_ = filled(factors, pairs, n, k, {draw.one_in(2), 1, draw.between(0, 3), draw.between(0, 3)});
    b_ = filled(factors, pairs, k, m, {draw.one_in(2), 1, draw.between(0, 3), draw.between(0, 3)});
    dy_ = filled(type, 1, n, rows, {true, 1, 8 * draw.between(0, 1)});
    x_ = filled(type, 1, m, rows, {true, 1, 8 * draw.between(0, 1)});
    t_ = filled(traits_of(factors).saved, 1, k, rows,
                {true, 1, staged ? static_cast<int>(-k & 7) : 0});
    if (draw.one_in(3)) scales_ = filled(draw.type(), 1, pairs, 1, {});
    if (!draw.one_in(4)) da_ = DeviceMatrix(factors, pairs, n, k, {});
    if (!draw.one_in(4)) db_ = DeviceMatrix(factors, pairs, k, m, {});
    if (!draw.one_in(4)) dx_ = DeviceMatrix(type, 1, m, rows, {true});
    if (draw.one_in(2)) {
      seed_memory_ = upload(&seed_, sizeof seed_);
      problem_.dropout = {static_cast<const int64_t*>(seed_memory_.get()), 0.3F};
    }
    problem_.factor = {b_.view(), a_.view()};
    problem_.dy = dy_.view();
    problem_.x = x_.view();
    problem_.t = t_.view();
    problem_.scales = scales_.view();
    problem_.gradient = {db_.view().data, da_.view().data};
    problem_.dx = dx_.view().data;
  }

  void run(const Device& device) {
    const backward::Plan plan = backward::plan(shape_of(problem_), device).value();
    const std::vector<char> nan(plan.workspace_bytes, '\xff');
    const auto workspace = upload(nan.data(), nan.size());
    fill_shared_memory_with_nan(device);
    backward::launch(problem_, plan, {device, Schedule::kPdl, nullptr, workspace.get()});
    for (DeviceMatrix* result : {&da_, &db_, &dx_}) {
      if (*result) result->fetch();
    }
  }

  void verify() const {
    const auto [n, k, m] = std::array{problem_.n, problem_.k, problem_.m};
    std::vector<Exact> da(problem_.pairs * n * k);
    std::vector<Exact> db(problem_.pairs * k * m);
    for (int row = 0; row < problem_.vectors; ++row) {
      const int64_t pair = index_.empty() ? 0 : index_[row / problem_.sorted.repeat];
      const bool has_pair = pair >= 0 && pair < problem_.pairs;
      const std::vector<double> kept = dropout_factors(row);
      std::vector<Exact> dx(m);
      for (int rank = 0; rank < k && has_pair; ++rank) {
        const double scale = problem_.scale * (scales_ ? scales_.at(0, pair) : 1);
        Exact u;
        for (int i = 0; i < n; ++i) {
          const Exact dy = Exact::of(scale * dy_.at(0, i, row));
          u.add(a_.at(pair, i, rank), dy);
          da[(pair * n + i) * k + rank].add(t_.at(0, rank, row), dy);
        }
        for (int j = 0; j < m; ++j) {
          db[(pair * k + rank) * m + j].add(kept[j] * x_.at(0, j, row), u);
          dx[j].add(kept[j] * b_.at(pair, rank, j), u);
        }
      }
      for (int j = 0; dx_ && j < m; ++j) {
        has_pair || pair == -1 ? expect(dx_, 0, j, row, dx[j])
                               : [&] { ASSERT_TRUE(std::isnan(dx_.at(0, j, row))); }();
      }
    }
    for (int64_t i = 0; da_ && i < std::ssize(da); ++i)
      expect(da_, i / k / n, i / k % n, i % k, da[i]);
    for (int64_t i = 0; db_ && i < std::ssize(db); ++i)
      expect(db_, i / m / k, i / m % k, i % m, db[i]);
  }

 private:
  std::vector<double> dropout_factors(int row) const {
    std::vector<double> all(problem_.m);
    for (int j = 0; j < problem_.m; ++j)
      all[j] = dropout_factor(problem_.dropout, seed_, row * problem_.m + j);
    return all;
  }

  static void expect(const DeviceMatrix& result, int64_t pair, int64_t row, int64_t col,
                     const Exact& exact) {
    if (::testing::Test::HasFailure()) return;
    const double rounding = traits_of(result.view().type).epsilon * std::abs(exact.value) + 0x1p-24;
    ASSERT_NEAR(result.at(pair, row, col), exact.value, 0x1p-14 * exact.size + rounding)
        << "pair " << pair << ", row " << row << ", column " << col;
  }

  DeviceMatrix filled(DType type, int64_t batch, int64_t rows, int64_t cols,
                      const Arrangement& how) {
    DeviceMatrix matrix(type, batch, rows, cols, how);
    matrix.randomize(draw_.random);
    return matrix;
  }

  void draw_index() {
    const int repeat = draw_.one_in(2) ? 1 : draw_.between(2, 70);
    const int pairs = draw_.size(6);
    index_.resize(ceil_div<int64_t>(problem_.vectors, repeat));
    std::ranges::generate(index_, [&] {
      return draw_.one_in(10) ? draw_.between(-3, pairs + 1) : draw_.between(0, pairs - 1);
    });
    std::vector<int64_t> order(index_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t entry) { return index_[entry]; });
    for (int value = -1; value <= pairs; ++value) {
      order.push_back(std::ranges::count_if(index_, [&](int64_t own) { return own < value; }));
    }
    sorted_memory_ = upload(order.data(), order.size() * sizeof(int64_t));
    const auto* sorted = static_cast<const int64_t*>(sorted_memory_.get());
    problem_.vectors = std::ssize(index_) * repeat;
    problem_.pairs = pairs;
    problem_.indexed = true;
    problem_.sorted = {sorted, sorted + index_.size(), repeat};
  }

  Draw& draw_;
  int64_t seed_ = 0x123456789abcdef;
  BackwardProblem problem_;
  DeviceMatrix a_, b_, dy_, x_, t_, scales_, da_, db_, dx_;
  std::vector<int64_t> index_;
  std::shared_ptr<void> sorted_memory_, seed_memory_;
};

using Backward = OnDevice;

TEST_F(Backward, GivesTheGradientsWithEveryKernel) {
  if (!device_.has_tensor_cores()) GTEST_SKIP() << "the backward kernels need sm_80";
  // The staged kernels, which come last, need sm_90.
  const auto have_all_run = [&] {
    const std::span<const Kernel> all = backward::kernels();
    return std::ranges::all_of(device_.has_wgmma() ? all : all.first(all.size() - 8),
                               [](const Kernel& kernel) { return kernel.prepared != 0; });
  };
  for (int i = 0; (i < case_count() || (i < 200 && !have_all_run())) && !HasFailure(); ++i) {
    SCOPED_TRACE("case " + std::to_string(i));
    Draw draw{std::mt19937(i)};
    BackwardCase problem(draw, i % 3 == 0);
    // Only on a small device does a block of a small problem use a stage twice.
    Device device = device_;
    if (draw.one_in(2)) device.sms = 1;
    problem.run(device);
    problem.verify();
  }
  EXPECT_TRUE(have_all_run());
}

TEST_F(Backward, AShortIndexIsSortedStablyWithWhatIsOutOfRangeFirst) {
  EXPECT_TRUE(sort_index::is_short(65536, 64) && sort_index::is_short(4096, 1024));
  EXPECT_FALSE(sort_index::is_short(65537, 1) || sort_index::is_short(4097, 1024));
  for (int seed = 0; seed < case_count() / 2; ++seed) {
    Draw draw{std::mt19937(seed)};
    const int pairs = draw.size(6);
    const int stride = draw.between(1, 2);
    const int entries = draw.size(9000);
    std::vector<int64_t> wide(entries * stride);
    std::ranges::generate(wide, [&] { return draw.between(-3, pairs + 1); });
    const std::vector<int32_t> narrow(wide.begin(), wide.end());
    const bool is_wide = draw.one_in(2);
    const auto index =
        is_wide ? upload(wide.data(), 8 * wide.size()) : upload(narrow.data(), 4 * narrow.size());
    const auto key = [&](int64_t entry) {
      return wide[entry * stride] >= pairs ? -2 : std::max<int64_t>(-2, wide[entry * stride]);
    };
    std::vector<int64_t> wanted(entries);
    std::iota(wanted.begin(), wanted.end(), 0);
    std::ranges::stable_sort(wanted, {}, key);
    for (int value = -1; value <= pairs; ++value)
      wanted.push_back(std::count_if(wanted.begin(), wanted.begin() + entries,
                                     [&](int64_t entry) { return key(entry) < value; }));
    std::vector<int64_t> sorted(wanted.size(), -1);
    const auto memory = upload(sorted.data(), 8 * sorted.size());
    auto* const order = static_cast<int64_t*>(memory.get());
    sort_index::launch({index.get(), stride, 1, pairs, is_wide}, entries, order, order + entries,
                       {device_});
    check_cuda(cudaMemcpy(sorted.data(), order, 8 * sorted.size(), cudaMemcpyDeviceToHost));
    ASSERT_EQ(sorted, wanted);
  }
}

TEST_F(Backward, TheMaskKernelDrawsTheHostsMask) {
  constexpr int kElements = 40003;
  const int64_t seed = 7;
  const auto on_device = upload(&seed, sizeof seed);
  const Dropout dropout{static_cast<const int64_t*>(on_device.get()), 0.25F};
  std::vector<char> mask(kElements + 1, 2);
  const auto memory = upload(mask.data(), mask.size());
  dropout_mask::launch(dropout, static_cast<bool*>(memory.get()), kElements, {device_});
  check_cuda(cudaMemcpy(mask.data(), memory.get(), mask.size(), cudaMemcpyDeviceToHost));
  for (int i = 0; i < kElements; ++i) ASSERT_EQ(mask[i], dropout_factor(dropout, seed, i) != 0);
  EXPECT_EQ(mask.back(), 2);
  EXPECT_NEAR(std::ranges::count(mask, 0), 0.25 * kElements, 400);
}

}  // namespace
}  // namespace lowrank::testing
