"""`aimdo demo`: a model at twice the memory allowed, checked against the plain model."""

import os
import sys
import time
from collections.abc import Iterator

import torch
from torch import nn

import aimdo
from aimdo_core.backend import discovery
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device

BLOCKS = 24
WARM_UP_STEPS = 4
TIMED_STEPS = 8


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.down(nn.functional.gelu(self.up(self.norm(x))))
        return x + change


def _choose_device() -> Device:
    if not os.environ.get("AIMDO_BACKEND", "").strip() and not torch.cuda.is_available():
        print("No GPU was found.")
        discovery.use("sim", "there is no GPU to use, so the demo needs the simulator")
    device = open_device(aimdo.backend(), None)
    caveat = "" if device.runtime.shows_speed else ". It shows behaviour, not speed."
    print(f"Device:   {device.traits().name.decode(errors='replace')}{caveat}")
    return device


def _with_progress(label: str, count: int) -> Iterator[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield from range(count)
        return
    for done in range(count + 1):
        bar = "##" * done + ".." * (count - done)
        end = "\n" if done == count else ""
        print(f"\r{label} [{bar}] {done / count:4.0%}", end=end, file=sys.stderr, flush=True)
        if done < count:
            yield done


def _run_steps(
    label: str, model: nn.Module, x: torch.Tensor, expected: torch.Tensor
) -> tuple[bool, float, int]:
    """Whether every output was as expected; and a timed step's seconds and uploaded bytes."""
    identical, started, uploaded = True, 0.0, 0
    for step in _with_progress(label, WARM_UP_STEPS + TIMED_STEPS):
        if step == WARM_UP_STEPS:
            started, uploaded = time.perf_counter(), aimdo.stats().uploaded_bytes
        identical &= torch.equal(model(x), expected)
    seconds, uploaded = time.perf_counter() - started, aimdo.stats().uploaded_bytes - uploaded
    return identical, seconds / TIMED_STEPS, uploaded // TIMED_STEPS


@torch.no_grad()
def run(report_path: str | None) -> int:
    device = _choose_device()
    shows_speed = device.runtime.shows_speed
    width, tokens, dtype = (1536, 16384, torch.half) if shows_speed else (384, 64, torch.float)
    torch.manual_seed(0)
    with device.torch_device:
        model = nn.Sequential(*(Block(width).to(dtype) for _ in range(BLOCKS)))
        x = torch.randn(tokens, width, dtype=dtype)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"Model:    {BLOCKS} blocks, {format_size(size)}")
    print(f"Allowed:  {format_size(size // 2)} of device memory", flush=True)

    expected = model(x)
    _, plain_seconds, _ = _run_steps("Plain    ", model, x, expected)
    aimdo.configure(vram_limit=size // 2)
    aimdo.offload(model)
    identical, seconds, streamed = _run_steps("Offloaded", model, x, expected)

    figures = aimdo.stats()
    share = figures.resident_bytes / figures.weight_bytes
    print(f"Stayed:   {format_size(figures.resident_bytes)} ({share:.0%} of the weights)")
    print(f"Streamed: {format_size(streamed)} a step, ahead of use")
    print(f"Held:     {format_size(figures.vram_bytes)} of device memory, transfer ring included")
    if shows_speed:
        print(
            f"Speed:    {seconds * 1e3:.1f} ms a step; {plain_seconds * 1e3:.1f} ms with no limit"
        )
    verdict = "bit-identical to" if identical else "DIFFERENT from"
    print(f"Output:   {verdict} the plain model's")
    if report_path is not None:
        aimdo.report(report_path)
        print(f"Report:   {report_path}")
    return 0 if identical else 1
