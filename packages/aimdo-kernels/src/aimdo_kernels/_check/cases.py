"""A call of each operation, at the sizes of a model's layer."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.gguf import BLOCKS
from .._ops.rowwise import hadamard
from .._runtime.calls import plans

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
GROUP, AWQ_GROUP, HEAD = 256, 64, 128


class Size(NamedTuple):
    tokens: int
    inputs: int
    outputs: int


SIZES = {
    "small": Size(40, 256, 72),
    "flux": Size(4608, 3072, 12288),
    "llama": Size(2048, 4096, 14336),
    "llama-decode": Size(1, 4096, 14336),
}


class Case(NamedTuple):
    label: str
    name: str
    arguments: dict[str, Any]


class _Values:
    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def floats(self, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).to(dtype)

    def codes(self, *shape: int, dtype: torch.dtype = torch.int8) -> Tensor:
        codes = torch.randint(256, shape, generator=self._generator, device=self._device)
        return codes.to(torch.uint8).view(dtype)

    def scales(self, *shape: int) -> Tensor:
        return self.floats(*shape, dtype=torch.float32).abs() / 64 + 0.01

    def blocks(self, kind: str, rows: int, width: int) -> Tensor:
        """With no byte that would make a scale infinite."""
        values, size = BLOCKS[kind]
        return self.codes(rows, width // values * size, dtype=torch.uint8) & 0xAF


def _by_parameter(size: Size, device: torch.device) -> dict[str, Callable[[], Any]]:
    """The usual value of a parameter of that name, or of that operation's."""
    (m, k, n), new = size, _Values(device)

    def heads() -> Tensor:
        return new.floats(1, m, k // HEAD, HEAD).transpose(1, 2)

    return {
        "x": lambda: new.floats(m, k),
        "weight": lambda: new.floats(n, k),
        "bias": lambda: new.floats(n),
        "rng": lambda: new.codes(m, k, dtype=torch.uint8),
        "h": lambda: hadamard(GROUP).to(device, BF16),
        "group_size": lambda: GROUP,
        "output_dtype_code": lambda: 2,
        **dict.fromkeys(("scale", "scale_a", "scale_b"), new.scales),
        **dict.fromkeys(("scales", "wscales", "weight_scale"), lambda: new.scales(n)),
        **dict.fromkeys(("qdata", "qweight"), lambda: new.codes(n, k // 2)),
        "dequantize_per_tensor_fp8 x": lambda: new.floats(n, k, dtype=E4M3),
        "dequantize_int8 q": lambda: new.codes(n, k),
        "dequantize_int8 scale": lambda: new.scales(n, 1),
        "tensorwise scale": lambda: None,
        "int8_linear weight": lambda: new.codes(n, k),
        "scaled_mm input": lambda: new.floats(m, k, dtype=E4M3),
        "scaled_mm weight": lambda: new.floats(n, k, dtype=E4M3).t(),
        "awq wscales": lambda: new.scales(k // AWQ_GROUP, n).to(BF16),
        "awq wzeros": lambda: new.floats(k // AWQ_GROUP, n) / 64,
        "awq group_size": lambda: AWQ_GROUP,
        "adaln x": lambda: new.floats(1, m, k),
        **dict.fromkeys(("adaln scale", "adaln shift"), lambda: new.floats(1, 1, k)),
        **dict.fromkeys(("rope x", "xq", "xk", "q", "k"), heads),
        **dict.fromkeys(("rope scale", "q_scale", "k_scale"), lambda: new.floats(HEAD)),
        "freqs_cis": lambda: new.floats(1, 1, m, HEAD // 2, 2, 2, dtype=torch.float32),
    }


def cases_of(name: str, size: Size, device: torch.device) -> Iterator[Case]:
    if name == "dequantize_gguf":
        for kind in BLOCKS:
            data = _Values(device).blocks(kind, size.outputs, size.inputs)
            yield Case(f"{name} {kind}", name, {"data": data, "kind": kind, "dtype": BF16})
        return
    makers, arguments = _by_parameter(size, device), {}
    for key, make in sorted(makers.items(), key=lambda pair: " " in pair[0]):
        part, _, parameter = key.rpartition(" ")
        if part in name and parameter in inspect.signature(plans[name]).parameters:
            arguments[parameter] = make
    made = {parameter: make() for parameter, make in arguments.items()}
    yield Case(name, name, made)
    if name == "int8_linear":
        yield Case(f"{name} convrot", name, made | {"convrot": True, "input_act": "gelu_tanh"})
        new = _Values(device)
        residual = {
            "residual": new.floats(size.tokens, size.outputs),
            "residual_scale": new.floats(size.outputs),
        }
        yield Case(f"{name} residual", name, made | residual)
