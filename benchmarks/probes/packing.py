"""How small packed weights are, and how fast they are unpacked. See docs/packing.md."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from aimdo_core.packing import format, unpacking
from benchmarks.offloaders import unpack_kernel

CHECKPOINTS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-base",
    "openai/whisper-small",
    "google/vit-base-patch16-224",
]
FP8, FP8_MAX = torch.float8_e4m3fn, 448
# How a weight becomes each, and its bits of mantissa and exponent.
OTHERS = {
    "float32": (lambda weight: weight.float().view(torch.int32), 23, 8),
    "float16": (lambda weight: weight.half().view(torch.int16), 10, 5),
    "scaled fp8": (
        lambda w: (w.float() * (FP8_MAX / w.abs().max())).to(FP8).view(torch.int8),
        3,
        4,
    ),
    "cast fp8": (lambda weight: weight.to(FP8).view(torch.int8), 3, 4),
}


def _packed_bits(weight):
    raw = weight.bfloat16().flatten().view(torch.uint8)
    raw = torch.nn.functional.pad(raw, (0, -len(raw) % format.BLOCK_BYTES))
    return 8 * len(format.pack(raw, 2 * len(raw), 256)[0])


def _estimated_bits(weight, name):
    """With a code of two bits or three, whichever is better, and escapes of whole exponents."""
    convert, mantissa, exponent = OTHERS[name]
    fields = (convert(weight).flatten().int() >> mantissa) & ((1 << exponent) - 1)
    counts = torch.bincount(fields, minlength=1 << exponent)

    def coded(bits):
        covered = counts.unfold(0, (1 << bits) - 1, 1).sum(1).max().item()
        return len(fields) * (1 + mantissa + bits + 1 / 16) + (len(fields) - covered) * exponent

    return min(coded(2), coded(3))


def _bits_in_each_type(weights):
    totals = [sum(map(_packed_bits, weights))]
    totals += [sum(_estimated_bits(weight, name) for weight in weights) for name in OTHERS]
    return [round(total / sum(weight.numel() for weight in weights), 2) for total in totals]


def bits(job):
    """For each value as bfloat16, and what the same idea could do for the other types."""
    random = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0)) * 0.02
    figures = {"types": ["bfloat16", *OTHERS], "random": _bits_in_each_type([random])}
    for name in [] if job.check else CHECKPOINTS:
        tensors = load_file(hf_hub_download(name, "model.safetensors")).values()
        large = [tensor for tensor in tensors if tensor.dim() == 2 and tensor.numel() >= 1 << 15]
        figures[name] = _bits_in_each_type(large)
    return figures


def _gpu_seconds(action, repeats):
    action()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)  # so that all is queued before any of it starts
    start.record()
    for _ in range(repeats):
        action()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _unpacking_rate(count):
    """Bytes read and written a second, over enough weights that no cache holds them."""
    raw = (torch.randn(count, device="cuda") * 0.02).bfloat16().view(torch.uint8)
    packed = unpacking.Packed(*format.pack(raw, len(raw), 1 << 15), unpack_kernel())
    pairs = [(packed.data.clone(), torch.empty_like(raw)) for _ in range((1 << 30) // len(raw))]
    seconds = _gpu_seconds(
        lambda: [packed.unpack(a.data_ptr(), b.data_ptr(), 0) for a, b in pairs], 3
    )
    assert torch.equal(pairs[-1][1], raw)
    return len(pairs) * (len(raw) + len(packed.data)) / seconds


def kernel(job):
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
    copy = 2 * len(source) / _gpu_seconds(lambda: target.copy_(source), 20)
    shares = {
        f"share_at_{2 * count / 1e6:.0f}_mb": _unpacking_rate(count) / copy
        for count in (3072 * 3072, 9216 * 3072, 15360 * 3072)
    }
    slowness = 1 / min(shares.values())
    return shares | {"copy_tb_per_second": copy / 1e12, "copy_over_slowest_rate": slowness}
