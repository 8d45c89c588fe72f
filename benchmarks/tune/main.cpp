// Times the configs of a kernel family on the GPU.
//
//   lowrank_tune < problems > timings
//   lowrank_tune features < timings       adds the features of gemv's cost model; needs no GPU
//
// A problem is a family's name and the fields of a Spec. The timings begin with the device's facts.
// Then each problem comes with its floor, and with a line for each config and its cold time. The
// first config is the planner's own. With `each` for the family, there is a line for each family's
// own plan, with the time that it expects and the time that it takes.
#include <sstream>

#include "lowrank/kernels/gemv/cost.h"
#include "tune/search.h"

namespace lowrank::tune {
namespace {

void print_timings() {
  Stopwatch stopwatch;
  std::cout << "device " << text_of(stopwatch.device()) << '\n';
  for (std::string family; std::cin >> family; std::cout.flush()) {
    search(stopwatch, read<Spec>(std::cin), family);
  }
}

void print_features() {
  Device device;
  Shape shape;
  for (std::string line, word; std::getline(std::cin, line);) {
    std::istringstream in(line);
    in >> word;
    if (word == "device") device = read<Device>(in);
    if (word == "gemv") shape = read<Spec>(in).shape();
    if (word != "config") {
      std::cout << line << '\n';
    } else if (const auto plan = plan_of(shape, device, read<gemv::Config>(in))) {
      std::cout << line << " | " << gemv::factor_microseconds(shape, device);
      for (const double feature : cost_features(shape, device, *plan)) std::cout << ' ' << feature;
      std::cout << '\n';
    }
  }
}

}  // namespace
}  // namespace lowrank::tune

int main(int count, char** /*arguments*/) try {
  count == 1 ? lowrank::tune::print_timings() : lowrank::tune::print_features();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "lowrank_tune: " << error.what() << '\n';
  return 1;
}
