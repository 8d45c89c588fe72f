"""A kernel on another stream that holds SMs until our work is done, as a collective does."""

import functools

import torch

_SOURCE = """
extern "C" __global__ void hold(volatile int* state, const long long* patience) {
  if (threadIdx.x == 0) {
    atomicAdd((int*)state, 1);
    const long long start = clock64();
    while (state[1] == 0 && clock64() - start < *patience) {}
    if (state[1] == 0) state[2] = 1;
  }
  __syncthreads();
}

extern "C" __global__ void wait_for_holders(volatile int* state, int count) {
  while (state[0] < count) {}
}
"""


@functools.cache
def _kernels():
    hold, wait = (torch.cuda._compile_kernel(_SOURCE, n) for n in ("hold", "wait_for_holders"))
    # A block that takes all the shared memory has an SM to itself.
    shared = torch.cuda.get_device_properties().shared_memory_per_block_optin
    hold.set_shared_memory_config(shared)
    return hold, wait, shared


def finishes_beside_held_sms(work, sms=32, seconds=2.0):
    """Whether `work` ends while so many SMs wait for it. They give up after about that time."""
    hold, wait, shared = _kernels()
    state = torch.zeros(3, dtype=torch.int32, device="cuda")  # Holders; work is done; gave up.
    patience = torch.tensor(int(seconds * 1.5e9), device="cuda")
    work()  # CUDA loads a kernel at its first launch, and for that it waits for all streams.
    state[1].fill_(0)
    wait(args=[state, 0])
    torch.cuda.synchronize()
    hold((sms, 1, 1), (1024, 1, 1), [state, patience], shared, torch.cuda.Stream())
    wait(args=[state, sms])
    work()
    state[1].fill_(1)
    torch.cuda.synchronize()
    return state[2].item() == 0
