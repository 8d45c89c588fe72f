"""What test_processes.py runs on two gloo ranks."""

import sys

import lowrank
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from support import plain_linear, plain_matmul, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

WHOLE = Replicate()
# The placements of A and B.
SHARDINGS = {
    "both": (Shard(0), Shard(0)),
    "row": (Shard(0), WHOLE),
    "column": (WHOLE, Shard(1)),
    "rank": (Shard(1), Shard(0)),
}


def products(matmul, linear, A, B, v, x, bias, add, middle):
    return [
        matmul(A, B, v),
        matmul(A, B, x.T, middle=middle, diagonal=bias),
        linear(x, A, B, bias, scale=0.5, add=add),
    ]


def check_sharding(mesh, placements):
    torch.manual_seed(0)
    local = randn((7, 3), (3, 7), (7,), (3, 7), (7,), (3, 7), (3,), dtype=torch.float64, grad=True)
    spread = [
        distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()
        for tensor, placement in zip(local, [*placements, *[WHOLE] * 5], strict=True)
    ]
    with torch.profiler.profile() as profile:
        results = [y.full_tensor() for y in products(lowrank.matmul, lowrank.linear, *spread)]
    assert "lowrank::product" in [event.name for event in profile.events()]
    expected = products(plain_matmul, plain_linear, *local)
    torch.testing.assert_close(results, expected)
    for outputs in (results, expected):
        sum(y.sin().sum() for y in outputs).backward()
    torch.testing.assert_close(
        [leaf.grad.full_tensor() for leaf in spread], [leaf.grad for leaf in local]
    )
    with torch.inference_mode():
        torch.testing.assert_close(lowrank.matmul(*spread[:3]).full_tensor(), expected[0])


def check_data_parallel(mesh, rank):
    """The gradients of an accelerated model are the mean of those of PEFT's over the ranks."""

    def build():
        torch.manual_seed(0)
        base = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
        return get_peft_model(base, LoraConfig(target_modules=["0", "2"], init_lora_weights=False))

    def gradients(model, x):
        model(x).square().mean().backward()
        return [own.grad for own in model.parameters() if own.requires_grad]

    reference, x = build(), torch.randn(2, 5, 8)
    expected = gradients(reference, x)
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        model = build()
        assert len(lowrank.peft.accelerate(model).changed) == 2
        ours = [getattr(own, "full_tensor", own.clone)() for own in gradients(wrap(model), x[rank])]
        torch.testing.assert_close(ours, expected)
    lowrank.peft.restore(model)
    assert not any(
        "lowrank" in kind.__module__ for own in model.modules() for kind in type(own).__mro__
    )
    torch.testing.assert_close(model(x), reference(x))


def run(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for placements in SHARDINGS.values():
        check_sharding(mesh, placements)
    check_data_parallel(mesh, rank)
    dist.barrier()
    dist.destroy_process_group()
    print("rank done", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(run, (sys.argv[1],), nprocs=2)
