"""Beside the real comfy-aimdo wheel, and under torch's real allocators."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.models import run_python

pytestmark = pytest.mark.gpu


def trace_of(whose):
    result = run_python(Path(__file__).with_name("random_operations.py"), whose, *"12345")
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout.splitlines()[-1])
    assert output["ours"] == (whose == "ours")
    return output["trace"]


def test_random_operations_look_the_same_on_comfy_aimdo(record_property):
    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.map(trace_of, ["ours", "theirs"])
    record_property("traces", json.dumps([ours, theirs]))
    assert len(ours) == 1000
    for mine, reference in zip(ours, theirs, strict=True):
        assert mine == reference


def test_planner_serves_torch_and_a_captured_graph():
    script = """if True:
        import aimdo_comfyui, torch
        aimdo_comfyui.install()
        from comfy_aimdo import control
        assert control.init() and control.init_device(0)
        weight, x = torch.randn(2, 1024, 1024, device="cuda").div(32)

        def block(x):
            return (x @ weight).relu() + x.sin()

        def step():
            y = x.clone()
            for _ in range(4):
                assert not graph.iterate("block")
                y.copy_(block(y))
            assert not graph.iterate()
            return y.data_ptr(), y.cpu()

        expected = block(block(block(block(x)))).cpu()
        graph, addresses = control.record(torch.cuda.current_stream()), set()
        for _ in range(3):
            address, y = step()
            addresses.add(address)
            assert torch.equal(y, expected) and not graph.pop()
            graph.push()
        assert len(addresses) == 1 and graph.rogue_count == 0 and graph.peak_used >= 12 << 20

        graph.pause(sync=True)
        side, captured, y = torch.cuda.Stream(), torch.cuda.CUDAGraph(), x.clone()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            block(y)
        with graph.use_stream(side):
            with torch.cuda.graph(captured, stream=side, capture_error_mode="thread_local"):
                graph.resume()
                y.copy_(block(y))
                graph.pause()
        graph.resume(sync=True)
        for _ in range(4):
            captured.replay()
        assert torch.equal(y.cpu(), expected)
        graph.pop()
    """
    result = run_python("-c", script, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert result.returncode == 0, result.stderr


def test_pluggable_allocator_serves_a_pool():
    script = """if True:
        import aimdo_comfyui, torch
        aimdo_comfyui.install()
        from comfy_aimdo import control, torch as aimdo_torch
        assert control.init() and control.init_device(0)
        allocator, before = aimdo_torch.get_torch_allocator(), control.get_total_vram_usage()
        pool = torch.cuda.MemPool(allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            x = torch.ones(64 << 20, dtype=torch.uint8, device="cuda")
        assert control.get_total_vram_usage() == before + x.nbytes and x.all()
        del x, pool
    """
    result = run_python("-c", script, PYTORCH_CUDA_ALLOC_CONF=None)
    assert result.returncode == 0, result.stderr
