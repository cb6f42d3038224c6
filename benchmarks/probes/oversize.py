"""Llama-3-8B's output head under a limit that is too small for it, beside one upload of it."""

import copy
from functools import partial
from statistics import median

import torch
from torch import nn

import aimdo
from benchmarks.gauges import Timer
from benchmarks.workloads.parts import fill

WIDTH, VOCABULARY, ROWS = 4096, 128256, (1, 512, 4096)


def _seconds(step, job):
    return median(Timer(step, job.device).steps(9)[4:])


@torch.no_grad()
def head(job):
    plain = fill(nn.Linear(WIDTH, VOCABULARY, bias=False, device="meta"), job.device)
    locked, target = plain.weight.cpu().pin_memory(), torch.empty_like(plain.weight)
    upload_seconds = _seconds(lambda: target.copy_(locked)[:1], job)
    aimdo.configure(vram_limit=locked.nbytes // 2)
    model, figures = aimdo.offload(copy.deepcopy(plain)), {}
    for rows in ROWS:
        x = torch.randn(rows, WIDTH, device=job.device).bfloat16()
        assert torch.equal(model(x), plain(x))
        seconds = _seconds(partial(lambda x: model(x)[:1], x), job)
        figures[f"{rows}_rows_over_upload"] = seconds / upload_seconds
    return figures
