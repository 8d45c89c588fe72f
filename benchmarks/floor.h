#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

extern "C" {

// `data` is 16-byte aligned, and `sink` has room for two values.
cudaError_t lowrank_read_only(const void* data, int64_t bytes, unsigned* sink, cudaStream_t stream);

// Fills L2 with that data, which is a whole number of megabytes.
cudaError_t lowrank_flush(const void* data, int64_t bytes, unsigned* sink, cudaStream_t stream);

// A tiny plain kernel, to stand between calls.
cudaError_t lowrank_tick(unsigned* counter, cudaStream_t stream);
}
