"""What workloads are made of."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock
from torch.nn.attention import SDPBackend, sdpa_kernel

POOL_ELEMENTS = 1 << 26


@dataclass
class Workload:
    model: object  # None if it comes from `load`
    step: Callable  # takes the placed model, and returns the output that is compared
    load: Callable | None = None  # how its users load it, which is then timed
    checkpoint: Path | None = None  # the folder from which aimdo fills an empty model
    set_up: Callable = lambda model: None  # runs once, when the model is in its place
    warm_up_steps: int = 5
    settling_seconds: float = 45  # the most that it then warms up for, while aimdo decides
    timed_steps: int = 9
    passes: int = 1  # in a step
    host_bound: bool = False
    spills: bool = False  # more than the weights must give way
    figures: dict = field(default_factory=dict)  # its own, which a step may change
    more_figures: Callable = lambda model, timer, figures: {}  # runs last, and only on aimdo


def fill(model, device="cpu"):
    """Gives an empty model bf16 weights, the same in every process."""
    # Drawing twelve billion numbers would take minutes, so each weight is its own slice of a pool.
    count = min(POOL_ELEMENTS, 2 * sum(parameter.numel() for parameter in model.parameters()))
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(count, generator=generator) * 0.02).to(device, torch.bfloat16)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = torch.empty(parameter.shape, dtype=torch.bfloat16, device=device)
        for number, piece in enumerate(values.view(-1).split(count * 15 // 16)):
            piece.copy_(pool[(index + number) * 1009 :][: len(piece)])
        if parameter.dim() == 1 and name.endswith("weight"):
            values += 1
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, requires_grad=False))
    return model.eval()


def written(job, name, write):
    """Whichever run needs it first writes it. Unless runs share the GPU, that is a plain one."""
    path = job.folder / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            write(unfinished := job.folder / f"unfinished-{name}")
            unfinished.rename(path)
            os.sync()
    return path


def home(job):
    """Where to fill a large model: the plain run saves the time of a copy in RAM."""
    return job.device if job.run.offloader == "plain" else "cpu"


def draw(device, **shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator).to(device, torch.bfloat16)
        for name, shape in shapes.items()
    }


def forward(inputs):
    return lambda model: model(**inputs, return_dict=False)[0]


def repeatable_attention():
    """Over long contexts cuDNN's attention differs from run to run, in the plain model too."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def replaying(step, device):
    """Captures it at the first call, when the model is in its place. The simulator only runs it."""

    @functools.cache
    def capture(model):
        for _ in range(3):
            step(model)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, step(model)

    def replay(model):
        graph, output = capture(model)
        graph.replay()
        return output

    return replay if device == "cuda" else step
