"""Measures the private memory that saving takes, in a process with no freed memory to use again."""

import contextlib
import ctypes
import sys
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, modeling_utils

import aimdo

from . import windows_branch
from .files import gives_notice, without_notice
from .private_memory import growth_during

MIB = 1 << 20
LAYERS, SHARD_BYTES = 8, 20 * MIB  # of 13.5 MiB each
M_MMAP_THRESHOLD = -3


def write(folder):
    for kind in windows_branch.KINDS:
        windows_branch.build(kind, 1).save_pretrained(folder / f"small {kind}")
        windows_branch.build(kind, LAYERS).save_pretrained(folder / kind)


def measure(folder):
    """Returns whether all is within limits."""
    if sys.platform == "linux":  # or glibc keeps tensors this small when they are freed
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    modeling_utils.sys, verdicts = windows_branch.WindowsSys(), []
    for kind in windows_branch.KINDS:
        aimdo.load(AutoModelForCausalLM, folder / f"small {kind}").save_pretrained(folder / "saved")
    for kind, notice, on_cpu in [
        ("llama", False, False),
        ("qwen3_moe", True, gives_notice(folder)),
    ]:
        path = folder / kind / "model.safetensors"
        with contextlib.nullcontext() if notice else without_notice(path):
            model = aimdo.load(AutoModelForCausalLM, folder / kind)
        _, peak, after = growth_during(partial(save, model, folder / "saved", on_cpu))
        print(f"{kind}: peak {peak.ram // MIB} MiB, afterwards {after.ram // MIB} MiB")
        # transformers makes each stack of experts whole as it rearranges it.
        verdicts += [peak.ram < SHARD_BYTES + 16 * MIB, after.ram < 8 * MIB]
    return all(verdicts)


def save(model, folder, on_cpu):
    (model.cpu() if on_cpu else model).save_pretrained(folder, max_shard_size=SHARD_BYTES)


if __name__ == "__main__":
    sys.exit(not measure(Path(sys.argv[1])))
