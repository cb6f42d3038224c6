"""Bits a weight once packed, on pretrained checkpoints and on the benchmarks' random weights; and
what the same idea could do for other types. Needs no GPU. See docs/packing.md."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from aimdo_core.packing import format

CHECKPOINTS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-base",
    "openai/whisper-small",
    "google/vit-base-patch16-224",
]
# The integer of the same size, and the bits of mantissa and exponent.
OTHERS = {
    torch.float32: (torch.int32, 23, 8),
    torch.float16: (torch.int16, 10, 5),
    torch.float8_e4m3fn: (torch.int8, 3, 4),
}


def packed_bits(weight):
    raw = weight.bfloat16().flatten().view(torch.uint8)
    raw = torch.nn.functional.pad(raw, (0, -len(raw) % format.BLOCK_BYTES))
    return 8 * len(format.pack(raw, 2 * len(raw), 256)[0])


def estimated_bits(weight, dtype):
    """A three-bit code for the best seven exponents, and escapes of the exponent's own width."""
    integer, mantissa, exponent = OTHERS[dtype]
    if dtype.itemsize == 1:
        weight = weight.float() * (448 / weight.abs().max())
    fields = (weight.to(dtype).view(integer).flatten().int() >> mantissa) & ((1 << exponent) - 1)
    covered = torch.bincount(fields, minlength=1 << exponent).unfold(0, 7, 1).sum(1).max().item()
    return len(fields) * (1 + mantissa + 3 + 1 / 16) + (len(fields) - covered) * exponent


def show(name, weights):
    count = sum(weight.numel() for weight in weights)
    bits = [sum(map(packed_bits, weights))]
    bits += [sum(estimated_bits(weight, dtype) for weight in weights) for dtype in OTHERS]
    print(f"{name:38}{weights[0].dtype!s:16}", *(f"{each / count:8.2f}" for each in bits))


if __name__ == "__main__":
    print(f"{'':38}{'stored as':16}", *(f"{name:>8}" for name in ("bf16", "fp32", "fp16", "fp8")))
    show("random", [torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0)) * 0.02])
    for name in CHECKPOINTS:
        tensors = load_file(hf_hub_download(name, "model.safetensors")).values()
        show(
            name, [tensor for tensor in tensors if tensor.dim() == 2 and tensor.numel() >= 1 << 15]
        )
