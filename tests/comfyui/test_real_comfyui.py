"""ComfyUI's own main.py, from the tree that COMFYUI_TREE names, with its requirements installed."""

import os
from contextlib import ExitStack

import pytest
import torch

from benchmarks.comfyui.files import write_models
from benchmarks.comfyui.server import ALLOCATORS, TURNS, Server, add_nodes

pytestmark = pytest.mark.comfyui


@pytest.mark.tooling
def test_it_starts_through_the_launcher_and_reads_checkpoints_through_us(tmp_path):
    add_nodes(tmp_path)
    write_models(tmp_path, (128, 1, 1), "ab")
    arguments = (os.environ["COMFYUI_TREE"], tmp_path, "--cpu", "--bf16-unet")
    with (
        Server(*arguments, "--enable-dynamic-vram", launcher=[]) as on,
        Server(*arguments, launcher=[]) as off,
    ):
        ours, plain = ([server.sample(*turn, 8, 2) for turn in TURNS[1:4]] for server in (on, off))
    assert on.log.count("is active in place of comfy-aimdo, on the simulator") == 1
    assert "DynamicVRAM support detected and enabled" in on.log
    assert "DynamicVRAM support detected" not in off.log
    assert [turn["digest"] for turn in ours] == [turn["digest"] for turn in plain]
    assert len({turn["digest"] for turn in ours}) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["cudaMallocAsync", "native"])
@pytest.mark.parametrize("launcher", [[], ["--compress"], ["--no-engine"]])
def test_latents_equal_those_on_comfy_aimdo(tmp_path, allocator, launcher, record_property):
    add_nodes(tmp_path)
    write_models(tmp_path, (1536, 4, 8), "ab")  # 1.3 GB
    reserve = torch.cuda.get_device_properties(0).total_memory / 2**30 - 0.8
    arguments = (
        os.environ["COMFYUI_TREE"],
        tmp_path,
        "--bf16-unet",
        "--reserve-vram",
        str(reserve),
        *ALLOCATORS[allocator],
    )
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(*arguments, launcher=each)) for each in (launcher, None)
        ]
        ours, theirs = ([server.sample(*turn, 32, 3) for turn in TURNS] for server in servers)
        record_property("turns", [ours, theirs])
        record_property("hit_microseconds", [server.hit_microseconds() for server in servers])
    for a, b in zip(ours, theirs, strict=True):
        assert (a["ours"], b["ours"], a["allocator"], b["allocator"]) == (
            True,
            False,
            allocator,
            allocator,
        )
        assert a["dynamic"]
        assert 0 < a["resident_bytes"] < a["model_bytes"]
    assert [turn["digest"] for turn in ours] == [turn["digest"] for turn in theirs]
    assert len({turn["digest"] for turn in ours}) >= 3
