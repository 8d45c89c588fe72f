#include "lowrank/kernels/gemv/instances.cuh"

namespace lowrank::gemv {
template void enter_kernels<DType::kFloat64>(Kernels&);
}
