#include "lowrank/kernels/gemv/instances.cuh"

namespace lowrank::gemv {
template void enter_kernels<DType::kBFloat16>(Kernels&);
}
