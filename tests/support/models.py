"""Models, and the comparison that most tests make."""

import copy
import ctypes
import itertools
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import aimdo

MIB = 1 << 20
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


def stack(layers=16, layer_bytes=MIB):
    """Square layers whose weights have exactly that size, and keep values in range."""
    width = int((layer_bytes // 4) ** 0.5)
    assert 4 * width * width == layer_bytes
    base = torch.randn(width, width) / width**0.5
    model = nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(layers)))
    for index, layer in enumerate(model):
        layer.weight = nn.Parameter(base.roll(index, 1))
        layer.bias = nn.Parameter(torch.randn(width))
    return model


def input_for(model, card, rows=4):
    return torch.randn(rows, model[0].in_features, device=card.device)


def plain_and_offloaded(model, card, vram_limit="8MiB"):
    """The plain model on the device, and the same one offloaded."""
    plain = copy.deepcopy(model).to(card.device)
    aimdo.configure(vram_limit=vram_limit)
    return plain, aimdo.offload(model)


def plain_and_streaming(model, card, share=0.4):
    """The same, with room for that share of the weights."""
    return plain_and_offloaded(
        model, card, max(4 * MIB, int(share * sum(p.nbytes for p in model.parameters())))
    )


@contextmanager
def streaming(target):
    """Fails unless what runs inside has to upload some weights more than once."""
    before = aimdo.stats(target).uploaded_bytes
    yield
    after = aimdo.stats(target)
    assert after.resident_bytes < after.weight_bytes
    assert after.uploaded_bytes - before > after.resident_bytes


def write_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def save(tensors, path, skew=0):
    """Without the safetensors package, which most platform tests do not have. The tensors begin
    that far past a multiple of 128 bytes."""
    names = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, tensor in tensors.items():
        dense = tensor.contiguous()
        offsets = [len(data), len(data) + dense.nbytes]
        header[name] = {"dtype": names[dense.dtype], "shape": dense.shape, "data_offsets": offsets}
        data += ctypes.string_at(dense.data_ptr(), dense.nbytes)
    text = json.dumps(header).encode()
    return write_safetensors(path, text + b" " * ((skew - 8 - len(text)) % 128), data)


class Runner:
    """An offloaded stack, each of whose steps is checked against the plain one's output."""

    def __init__(self, card, layers=16, layer_bytes=MIB):
        self.model = stack(layers, layer_bytes)
        self.x = input_for(self.model, card)
        with torch.no_grad():
            self.expected = copy.deepcopy(self.model).to(card.device)(self.x)
        aimdo.offload(self.model)

    @property
    def stats(self):
        return aimdo.stats(self.model)

    @torch.no_grad()
    def step(self, count=1):
        """Returns the bytes that the last step uploaded."""
        for _ in range(count):
            before = self.stats.uploaded_bytes
            assert torch.equal(self.model(self.x), self.expected)
        return self.stats.uploaded_bytes - before


def run_python(*arguments, under=(), **environment):
    """In a new process, which can import the tests' helpers. `None` unsets a variable."""
    paths = [
        environment.pop("PYTHONPATH", None),
        Path(__file__).parents[1],
        os.getenv("PYTHONPATH"),
    ]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    variables = {k: v for k, v in (os.environ | environment).items() if v is not None}
    return subprocess.run(
        [*under, sys.executable, *arguments],
        env=variables,
        capture_output=True,
        text=True,
        timeout=280,
    )


def calls_in(action):
    """A measure of its work that no other program's load changes."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)
