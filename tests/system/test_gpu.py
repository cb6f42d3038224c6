"""What the simulator cannot show."""

import ctypes
import json
from pathlib import Path

import pytest
import torch

import aimdo
from support.models import MIB, Runner, plain_and_offloaded, run_python, streaming

pytestmark = pytest.mark.gpu


def passes_under(mode, chosen, *names):
    files = [Path(__file__).parents[1] / name for name in names]
    result = run_python("-m", "pytest", "-q", "-k", chosen, *files, PYTORCH_CUDA_ALLOC_CONF=mode)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("mode", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_pressure_in_the_other_allocator_modes(mode):
    files = ("memory/test_vbar.py", "engine/test_residency.py", "system/test_gpu.py")
    chosen = "tensor or shrink or runs_out or headroom or allocates or capture or hooks or doctor"
    # The next two choose their own allocator, so they would only be repeated.
    passes_under(mode, f"({chosen}) and not under_the_async_allocator", *files)


def test_packed_model_is_captured_under_the_async_allocator():
    test = "integrations/test_cuda_graphs.py::test_decoding_in_a_graph"
    passes_under("backend:cudaMallocAsync", "", test)


def test_capture_that_fails_does_not_end_the_process_under_the_async_allocator():
    passes_under("backend:cudaMallocAsync", "not_page_locked", "experts/test_captured.py")


def test_default_headroom_lets_libraries_load_on_a_full_card():
    script = """if True:
        import concurrent.futures, torch, aimdo
        from support import cards
        card = cards.open_card()
        card.leave_free(4 << 30)
        vbar = aimdo.VBAR("8GiB")
        for offset in range(0, vbar.size, vbar.page_size):
            with vbar.pinned(offset, 1):
                pass
        assert 3 << 30 < vbar.resident_bytes < 4 << 30
        x = torch.randn(2, 64, 64, 64, device="cuda")
        half = x.bfloat16()
        results = [
            half @ half,
            torch.nn.functional.conv2d(half, half[:, :, :3, :3]),
            torch.nn.functional.scaled_dot_product_attention(half, half, half),
            torch.nn.functional.interpolate(x, scale_factor=2, mode="bicubic"),
            torch.fft.rfft2(x).abs(),
            x.sort().values,
            concurrent.futures.ThreadPoolExecutor().submit(lambda: x @ x).result(),
            x.double().sin(),
            x[0, 0].softmax(0).multinomial(1),
        ]
        assert all(result.isfinite().all() for result in results)
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_doctor_passes_and_measures_the_bus():
    result = run_python("-m", "aimdo", "doctor", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert Path(report["runtime_path"]).exists()
    assert report["devices"][0]["name"] == torch.cuda.get_device_name(0)
    assert report["devices"][0]["bus_bytes_per_second"] > 0


def test_hooks_fire(card):
    calls = card.context.info().hook_calls
    torch.empty(card.free_bytes() // 8, dtype=torch.uint8, device=card.device)
    assert card.context.info().hook_calls > calls


def test_capture_of_other_work_is_seen_and_undisturbed(card):
    vbar = aimdo.VBAR(64 * MIB)
    with vbar.pinned(0, vbar.size):
        x = torch.ones(8, device=card.device) * 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
        aimdo.configure(vram_limit=0)
        assert vbar.resident_bytes == vbar.size
    graph.replay()
    assert y.tolist() == [2] * 8
    aimdo.configure(vram_limit=0)
    assert vbar.resident_bytes == 0


@pytest.mark.gpu(machines=[("cuda", "linux")])
def test_capture_outlasts_one_that_begins_as_a_conditional_nodes_does(card):
    """These are torch's calls for the body of a torch.cond, which older versions cannot capture."""
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")  # torch's own
    outer, inner = torch.cuda.Stream(), torch.cuda.Stream()
    branch, body, relaxed = ctypes.c_void_p(inner.cuda_stream), ctypes.c_void_p(), 2
    assert runtime.cudaGraphCreate(ctypes.byref(body), 0) == 0
    vbar = aimdo.VBAR(64 * MIB)
    with vbar.pinned(0, vbar.size):
        x = torch.ones(8, device=card.device) * 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=outer):
        y = x * 2
        none = ctypes.c_size_t(0)
        assert runtime.cudaStreamBeginCaptureToGraph(branch, body, None, None, none, relaxed) == 0
        assert runtime.cudaStreamEndCapture(branch, ctypes.byref(ctypes.c_void_p())) == 0
        aimdo.configure(vram_limit=0)
        assert vbar.resident_bytes == vbar.size
    graph.replay()
    assert y.tolist() == [2] * 8
    aimdo.configure(vram_limit=0)
    assert vbar.resident_bytes == 0
    assert runtime.cudaGraphDestroy(body) == 0


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_that_goes_round_torchs_python_class_is_refused(card):
    run = Runner(card)
    run.step()
    refused = pytest.raises(aimdo.CaptureError, match=r"unless a torch\.cuda\.CUDAGraph")
    capture = torch.cuda.graph(torch._C._CUDAGraph(), pool=torch.cuda.graph_pool_handle())
    with torch.no_grad(), capture, refused:
        run.model(run.x)
    run.step()


@torch.no_grad()
def test_write_to_a_held_state_dict_does_not_reach_back_into_a_queued_pass(card):
    aimdo.configure(vram_limit="4MiB")
    run = Runner(card)
    weights = [tensor for tensor in run.model.state_dict().values() if tensor.is_cpu]
    run.step(3)
    torch.cuda._sleep(200_000_000)
    output = run.model(run.x)
    for weight in weights:
        weight.zero_()
    assert torch.equal(output, run.expected)


def test_owner_can_still_copy_a_page_locked_weight(card):
    aimdo.configure(vram_limit="4MiB")
    run = Runner(card)
    state = run.model.state_dict()
    run.step(3)
    streamed = run.stats.weight_bytes - run.stats.resident_bytes
    assert streamed >= 14 * MIB
    assert run.stats.pinned_host_bytes >= 0.98 * streamed
    for tensor in state.values():
        assert torch.equal(tensor.to(card.device).cpu(), tensor.cpu())


@torch.no_grad()
def test_triton_kernel_is_handed_a_weight(card):
    from support.triton_layer import Scaled

    plain, model = plain_and_offloaded(
        torch.nn.Sequential(*(Scaled(MIB // 4) for _ in range(32))), card
    )
    x = torch.randn(MIB // 4, device=card.device)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
