"""Seeded calls of each operation, with odd shapes, strides, dtypes and values."""

import random

import torch

from aimdo_kernels._ops.gguf import BLOCKS
from aimdo_kernels._ops.rowwise import hadamard

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


class Draws:
    def __init__(self, seed, device):
        self.chance, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(self.chance.getrandbits(32))
        self.dtype = self.one_of(*FLOATS)

    def one_of(self, *choices):
        return self.chance.choice(choices)

    def leading(self):
        return self.one_of((), (1,), (3,), (2, 1), (2, 3))

    def strided(self, tensor):
        """The same values: as they are, transposed, with gaps, or at an odd address."""
        tensor, layout = tensor.to(self.device), self.one_of("dense", "reversed", "gaps", "shifted")
        if layout == "dense" or not tensor.ndim:
            return tensor
        if layout == "reversed":
            order = tuple(reversed(range(tensor.ndim)))
            return tensor.permute(order).contiguous().permute(order)
        width = tensor.shape[-1]
        room = tensor.new_empty(*tensor.shape[:-1], 2 * width + 1)
        return (room[..., 1::2] if layout == "gaps" else room[..., 1 : width + 1]).copy_(tensor)

    def floats(self, *shape, dtype=None, size=1.0):
        values = torch.randn(shape, generator=self.generator) * size
        return self.strided(values.to(dtype or self.dtype))

    def wild(self, *shape):
        """Over many magnitudes, with zeros."""
        size = self.one_of(0, 1e-7, 1e-3, 1, 300)
        values = self.floats(*shape, size=size)
        return values.masked_fill_(self.codes(*shape) > 100, 0)

    def whole(self, *shape):
        """Their sums are exact in any order, so rotating them is too."""
        return self.strided((self.codes(*shape) // 4).to(self.dtype))

    def codes(self, *shape, dtype=torch.int8):
        codes = torch.randint(256, shape, generator=self.generator, dtype=torch.uint8)
        return self.strided(codes.view(dtype))

    def scales(self, *shape, dtype=torch.float32):
        values = torch.rand(shape, generator=self.generator) * 0.1 + 0.01
        return self.strided(values.to(dtype))

    def rotation(self):
        group = self.one_of(4, 16, 64, 256, 1024)
        return group, max(group, 64) * self.one_of(1, 3, 5)


def _elements(name, new):
    shape = (*new.leading(), new.one_of(1, 7, 130, 4099))
    if name == "dequantize_per_tensor_fp8":
        x = new.codes(*shape, dtype=new.one_of(*FP8))
        return {"x": x, "scale": new.scales(*new.one_of((), (1,))), "output_type": new.dtype}
    arguments = {"x": new.wild(*shape)}
    if name.endswith("fp8"):
        arguments["output_type"] = new.one_of(*FP8)
    else:
        arguments["stochastic_rounding"] = new.one_of(0, None, 7)
    if name == "quantize_per_tensor_fp8":
        arguments["scale"] = new.scales()
    if name == "stochastic_rounding_fp8":
        arguments["rng"] = new.codes(*shape, dtype=torch.uint8)
    if name == "quantize_int8_tensorwise":
        arguments["scale"] = new.one_of(None, "recalculate", 0.3, 0, new.scales(1))
    return arguments


def _rotating_quantiser(name, new):
    (group, width), seed = new.rotation(), new.one_of(0, 7)
    x = new.whole(new.one_of(1, 3), width)
    if name == "quantize_and_rotate_rowwise":
        h = hadamard(group).to(x)
        return {"x": x[None], "h": h, "group_size": group, "stochastic_rounding": seed}
    key = "convrot_groupsize" if "w4a4" in name else "group_size"
    return {"weight": x, key: group, "stochastic_rounding": seed}


def _dequantiser(name, new):
    (group, width), rows = new.rotation(), new.one_of(1, 3)
    if "w4a4" in name:
        codes = {"qdata": new.codes(rows, width // 2), "scales": new.scales(rows)}
        return codes | {"convrot_groupsize": group, "output_dtype": new.dtype}
    shape = (rows, width) if "convrot" in name else (*new.leading(), new.one_of(1, 7, 4099))
    arguments = {"q": new.codes(*shape), "scale": new.scales(*new.one_of((), (*shape[:-1], 1)))}
    arguments |= {"group_size": group} if "convrot" in name else {}
    return arguments | ({"output_dtype_code": new.one_of(0, 1, 2)} if "_dtype" in name else {})


def _product(name, new):
    rows, n = new.one_of((1,), (2, 3), (35,), (130,)), new.one_of(1, 17, 150)
    group, k = new.one_of(16, 64), new.one_of(64, 192)
    bias = new.one_of(None, new.floats(n))
    if name == "scaled_mm_v2":
        k, kinds = new.one_of(1, 7, 200), new.one_of(FP8[:1] * 2, FP8[:1] * 2, FP8, FP8[::-1])
        factors = {"input": new.floats(rows[0], k, dtype=kinds[0]), "scale_a": new.scales()}
        factors |= {"weight": new.floats(k, n, dtype=kinds[1]), "scale_b": new.scales(1)}
        return factors | {"bias": bias, "out_dtype": new.dtype}
    if name == "convrot_w4a4_linear":
        weight = {"qweight": new.codes(n, k // 2), "wscales": new.scales(n)}
        return weight | {"x": new.whole(*rows, k), "bias": bias, "convrot_groupsize": group}
    if name == "gemv_awq_w4a16":
        group = new.one_of(2, 24, 64, 256)
        k = group * new.one_of(1, 3)
        weight = {"qweight": new.codes(n, k // 2), "wzeros": new.floats(k // group, n, size=0.1)}
        weight["wscales"] = new.scales(k // group, n, dtype=new.dtype)
        x = new.floats(*rows, k, dtype=new.one_of(*FLOATS))
        return weight | {"x": x, "bias": bias, "group_size": group}
    convrot, act = (
        new.one_of(False, True),
        new.one_of(None, "gelu_tanh", "rms_norm", "swiglu", "situ"),
    )
    k, rows = k if convrot else new.one_of(13, 200), new.one_of((1,), (2, 3), (35,))
    arguments = {"x": new.floats(*rows, k * (2 if act in ("swiglu", "situ") else 1), size=3)}
    arguments |= {"weight": new.codes(n, k), "weight_scale": new.scales(*new.one_of((), (n, 1)))}
    arguments |= {"bias": bias, "out_dtype": new.one_of(*FLOATS), "input_act": act}
    arguments |= {"convrot": convrot, "convrot_groupsize": group}
    arguments |= {"input_act_weight": new.floats(k), "input_act_eps": 0.5}
    if new.one_of(False, True):
        arguments["residual"] = new.floats(*new.one_of((*rows, n), (n,)), size=30)
        arguments["residual_scale"] = new.floats(*new.one_of((n,), (1,), (*rows, 1)))
    return arguments


def _rope(name, new):
    batch, heads, tokens, width = (
        new.one_of(*each) for each in ((1, 2), (1, 3), (1, 3), (2, 24, 128))
    )
    rot_dim = new.one_of(0, width, 2) if name.rstrip("_") == "rms_rope_split_half" else 0
    heads_first, are_angles_shared = new.one_of(False, True), new.one_of(True, True, False)
    other_heads = new.one_of(heads, 1) if are_angles_shared else heads

    def ordered(heads, tokens):
        return (heads, tokens) if heads_first else (tokens, heads)

    surplus = 2 if heads_first and tokens > 1 and "split" not in name else 0
    shape = (new.one_of(1, batch), *ordered(1 if are_angles_shared else heads, tokens + surplus))
    freqs = new.floats(*shape, (rot_dim or width) // 2, 2, 2, dtype=new.one_of(*FLOATS))
    q, k = (new.floats(batch, *ordered(each, tokens), width) for each in (heads, other_heads))
    arguments = {"freqs_cis": freqs} | ({"epsilon": 0.25} if "rms" in name else {})
    if "1" in name:
        return arguments | {"x": q} | ({"scale": new.floats(width)} if "rms" in name else {})
    if "rms" not in name:
        return arguments | {"xq": q, "xk": k}
    arguments |= {"q": q, "k": k, "q_scale": new.floats(width)}
    arguments["k_scale"] = new.one_of(None, new.floats(width))
    return arguments | ({"rot_dim": rot_dim} if "split" in name else {})


def _adaln(name, new):
    shape = (*new.one_of((), (3,), (2, 3), (2, 2, 2, 2)), new.one_of(2, 7, 600))
    scale, shift = (
        new.floats(*[new.one_of(1, size, size) for size in shape][new.one_of(0, 0, 1) :])
        for _ in range(2)
    )
    return {"x": new.floats(*shape), "scale": scale, "shift": shift, "eps": 0.25}


def _gguf(name, new):
    kind = new.one_of(*BLOCKS)
    data = new.codes(*new.leading(), BLOCKS[kind][1] * new.one_of(1, 9), dtype=torch.uint8)
    return {"data": data, "kind": kind, "dtype": new.dtype, "compute_dtype": torch.float32}


def draw_call(name, seed, device):
    if name.startswith("dequantize"):
        draw = {"dequantize_gguf": _gguf, "dequantize_per_tensor_fp8": _elements}.get(
            name, _dequantiser
        )
    elif name.startswith(("quantize", "stochastic")):
        draw = _rotating_quantiser if "rot" in name else _elements
    else:
        draw = _rope if "rope" in name else _adaln if "adaln" in name else _product
    return draw(name, Draws(f"{name} {seed}", device))
