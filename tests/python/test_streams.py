"""Streams, threads, graphs and schedules. All of it needs a GPU."""

from concurrent.futures import ThreadPoolExecutor

import lowrank
import pytest
import torch
from blocker import finishes_beside_held_sms
from support import each_dtype, needs_gpu, ones, plain_linear, randn, run_script, signs

pytestmark = needs_gpu


def exact_problem(n, k, m, *vectors):
    A, B, v = signs((n, k), (k, m), (m, *vectors), device="cuda")
    return (A, B, v), (A.double() @ (B.double() @ v.double())).float()


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@each_dtype
@pytest.mark.parametrize("vectors", [(), (4,)])
@pytest.mark.parametrize("m", [100, 5000, 30000])
def test_same_bits_under_either_schedule_eager_or_captured(dtype, vectors, m):
    operands = randn((3000, 41), (41, m), (m, *vectors), device="cuda", dtype=dtype)
    first = lowrank.matmul(*operands)
    for schedule in ("fused", "chained", "auto"):
        lowrank.set_schedule(schedule)
        assert lowrank.get_schedule() == schedule
        graph, replayed = captured(lambda: lowrank.matmul(*operands))
        graph.replay()
        assert torch.equal(replayed, first) and torch.equal(lowrank.matmul(*operands), first)


def test_auto_is_chained_eagerly_and_under_capture():
    operands, _ = exact_problem(5000, 1000, 4000)
    assert "schedule: chained" in lowrank.explain(*operands)
    _, (plan, _) = captured(lambda: (lowrank.explain(*operands), lowrank.matmul(*operands)))
    assert "schedule: chained" in plan
    lowrank.set_schedule("fused")
    assert "schedule: fused" in lowrank.explain(*operands)


def test_the_main_product_waits_for_no_other_stream():
    operands, _ = exact_problem(5000, 1000, 4000)
    assert finishes_beside_held_sms(lambda: lowrank.matmul(*operands))


@pytest.mark.parametrize("rows", [1, 8, 64, 300, 4096])
@pytest.mark.parametrize(("k", "pairs"), [(16, 0), (64, 2), (512, 0)])
@pytest.mark.parametrize("has_weight", [False, True])
def test_no_family_waits_for_another_stream(rows, k, pairs, has_weight):
    stack, m = [pairs] * (pairs > 0), 14336
    x, A, B, W = randn(
        (rows, m), (*stack, 4096, k), (*stack, k, m), (4096, m), device="cuda", dtype=torch.bfloat16
    )
    index = torch.arange(rows, device="cuda") % pairs if pairs else None
    weight = W if has_weight else None
    assert finishes_beside_held_sms(lambda: lowrank.linear(x, A, B, index=index, weight=weight))


def test_small_factors_take_one_plain_launch_on_hopper(schedule):
    plan = lowrank.explain(*exact_problem(512, 8, 512)[0])
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need sm_90")
    assert "schedule: one plain launch" in plan and "workspace: 0 bytes" in plan


def test_extra_memory_is_of_the_order_of_k():
    operands, expected = exact_problem(50000, 100, 40000)
    out = torch.empty_like(expected)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    lowrank.matmul(*operands, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 128 * 104 * 4
    assert torch.equal(out, expected)


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("m", [512, 20000], ids=["one launch", "two phases"])
def test_two_streams_share_no_state(schedule, threads, m):
    calls = 10_000
    problems = [exact_problem(512, 32, m) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in problems]
    results = [torch.empty(calls, 512, device="cuda") for _ in problems]
    torch.cuda.synchronize()

    def work(which, rows):
        with torch.cuda.stream(streams[which]):
            for row in rows:
                lowrank.matmul(*problems[which][0], out=results[which][row])

    if threads:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2), [range(calls)] * 2))
    else:
        for start in range(0, calls, 10):
            work(0, range(start, start + 10))
            work(1, range(start, start + 10))
    torch.cuda.synchronize()
    for result, (_, expected) in zip(results, problems, strict=True):
        assert bool((result == expected).all())


def test_a_side_stream_and_a_new_thread(schedule):
    A, B, v = ones("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert lowrank.matmul(A, B, v.fill_(2)).tolist() == [32] * 4
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lowrank.matmul, A, B, v).result().tolist() == [32] * 4


def test_no_call_synchronizes():
    A, B, x = randn(
        (2, 64, 8), (2, 8, 64), (600, 64), device="cuda", dtype=torch.float16, grad=True
    )
    index = torch.zeros(600, dtype=torch.int64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = lowrank.linear(x, list(A), list(B), index=index, scale=[1.0, 2.0]) + lowrank.linear(
            x, A[0], B[0]
        )
        (y + lowrank.matmul(A[0], B[0], x[0])).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bool(x.grad.isfinite().all())


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(("size", "vectors"), [(16, (3,)), (64, ()), (256, ()), (1024, ())])
def test_each_call_sees_what_the_kernel_before_it_wrote(schedule, capture, size, vectors):
    identity = torch.eye(size, device="cuda")
    shift = identity.roll(1, 0)
    start = torch.rand(size, *vectors, device="cuda")
    A, B = torch.zeros_like(shift), torch.zeros_like(shift)

    def chain():
        v = start
        for step in range(1000):
            if step % 10 == 0:  # Another's kernels write both factors, with the signs changed.
                torch.mul(shift, (-1) ** (step // 10), out=A)
                torch.mul(shift, (-1) ** (step // 10), out=B)
            v = lowrank.matmul(A, B, v)
        # Ours write both factors.
        twice, thrice = lowrank.matmul(shift, shift, identity), lowrank.matmul(shift, shift, shift)
        return lowrank.matmul(twice, thrice, v)

    chain()
    graph, v = captured(chain) if capture else (None, chain())
    if capture:
        graph.replay()
    assert torch.equal(v, start.roll(2005, 0))


def test_graphs_replay_with_new_inputs_and_indices(schedule):
    A, B, x = signs((3, 300, 16), (3, 16, 200), (20, 200), device="cuda")
    index = torch.full((20,), -1, device="cuda")
    graphs = [
        captured(lambda: lowrank.linear(x, list(A), list(B), index=index)),
        captured(lambda: lowrank.matmul(A[0], B[0], x[0])),
    ]
    for _ in range(5):
        index.random_(-1, 3)
        for tensor in (A, B, x):
            tensor.random_(-1, 2)
        for graph, _ in graphs:
            graph.replay()
            assert torch.equal(lowrank.linear(x, A[1], B[1]), plain_linear(x, A[1], B[1]))
        assert torch.equal(graphs[0][1], plain_linear(x, A, B, index=index))
        assert torch.equal(graphs[1][1], plain_linear(x[0], A[0], B[0]))


def test_repeatable_beside_a_busy_stream():
    A, B, v, x, noise = randn(
        (2, 2000, 32), (2, 32, 3000), (3000,), (9, 3000), (2048, 2048), device="cuda", grad=True
    )
    index = torch.arange(9, device="cuda") % 2
    busy = torch.cuda.Stream()
    busy.wait_stream(torch.cuda.current_stream())

    def bits():
        y = lowrank.linear(x, A, B, index=index) + lowrank.matmul(A[0], B[0], v)
        return torch.cat([part.flatten() for part in (y, *torch.autograd.grad(y, (A, B, v, x), y))])

    first = bits()
    different = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(1000):
        with torch.cuda.stream(busy), torch.no_grad():
            noise @ noise
        different |= (bits() != first).any()
    assert not different.item()


def test_capture_as_the_first_call_then_a_green_context(tmp_path):
    script = """
        import torch, lowrank
        A, B, v = (torch.ones(s, device="cuda") for s in [(5000, 1000), (1000, 4000), (4000,)])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = lowrank.matmul(A, B, v)
        graph.replay()
        print(y.unique().item(), lowrank.matmul(A, B, v).unique().item())
        torch.cuda.synchronize()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        for schedule in ("fused", "auto", "chained"):
            lowrank.set_schedule(schedule)
            print(lowrank.matmul(A, B, v).unique().item())
        green.pop_context()
    """
    assert run_script(script, tmp_path, timeout=90).stdout.split() == ["4000000.0"] * 5


@pytest.mark.parametrize("sms", [8, 16])
def test_a_green_context_too_small_for_the_largest_clusters(tmp_path, sms):
    script = f"""
        import torch, lowrank
        sizes = [(4096, k, m, b) for k in (8, 16, 32, 400) for m in (2048, 8192) for b in (1, 8)]
        problems = [
            [torch.ones(s, device="cuda", dtype=torch.bfloat16) for s in [(n, k), (k, m), (m, b)]]
            for n, k, m, b in sizes
        ]
        expected = [lowrank.matmul(*operands) for operands in problems]
        torch.cuda.synchronize()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms={sms}, device_id=0)
        green.set_context()
        for schedule in ("fused", "chained"):
            lowrank.set_schedule(schedule)
            print(all(torch.equal(lowrank.matmul(*p), y) for p, y in zip(problems, expected)))
        green.pop_context()
    """
    assert run_script(script, tmp_path, timeout=90).stdout.split() == ["True"] * 2


def test_a_held_back_gemm_in_a_green_context(tmp_path):
    script = """
        import torch, lowrank
        options = {"device": "cuda", "dtype": torch.bfloat16}
        A, B = torch.ones(1024, 16, **options), torch.ones(16, 16384, **options)
        W = torch.ones(1024, 16384, **options) * 16
        A.requires_grad_()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
        green.set_context()
        for rows in (160, 256, 2048):
            x = torch.ones(rows, 16384, **options)
            with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
                print(lowrank.linear(x, A, B, weight=W).eq(32 * 16384).all().item())
        green.pop_context()
    """
    assert run_script(script, tmp_path, timeout=90).stdout.split() == ["True"] * 3


def test_soak_of_a_million_calls():
    shapes = [(64, 8, 64), (4096, 16, 4096), (333, 41, 777), (1000, 100, 900, 3), (50, 7, 33, 9)]
    problems = [exact_problem(*shape) for shape in shapes]
    streams = [torch.cuda.Stream() for _ in range(2)]
    run = 100
    rows = [[torch.empty(run, *y.shape, device="cuda") for _, y in problems] for _ in streams]
    outs = [[block.unbind() for block in blocks] for blocks in rows]
    mismatches = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    memory = []
    for turn in range(1_000_000 // run):
        which, shape = turn % 2, turn % len(problems)
        operands, expected = problems[shape]
        lowrank.set_schedule(("fused", "chained", "auto")[turn % 3])
        with torch.cuda.stream(streams[which]):
            for out in outs[which][shape]:
                lowrank.matmul(*operands, out=out)
            mismatches[which] += (rows[which][shape] != expected).sum()
            rows[which][shape].fill_(torch.nan)
        if turn % 1000 == 999:
            memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    torch.cuda.synchronize()
    assert [count.item() for count in mismatches] == [0, 0]
    assert len(set(memory)) == 1
