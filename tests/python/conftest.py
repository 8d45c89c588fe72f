import hypothesis
import lowrank
import pytest
import torch
from support import HAS_KERNELS, NO_KERNELS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not HAS_KERNELS, reason=NO_KERNELS)),
    ]
)
def device(request):
    return request.param


@pytest.fixture(params=["fused", "chained"])
def schedule(request):
    lowrank.set_schedule(request.param)
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    lowrank.set_schedule("auto")
    yield
    torch.compiler.reset()
