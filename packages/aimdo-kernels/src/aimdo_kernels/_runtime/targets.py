"""What each GPU is, and whether kernels can run here at all. It needs no Triton."""

import functools
from enum import Enum
from importlib.util import find_spec
from typing import NamedTuple

import torch

from aimdo_core.torch_compat import triton_support
from aimdo_core.torch_compat.triton_support import target_name

# Triton reads this as it is imported.
INTERPRETED = triton_support.INTERPRETED


class Family(Enum):
    AMPERE = "Ampere and later, but for Hopper"
    HOPPER = "Hopper"
    RDNA2 = "RDNA 2"
    RDNA3 = "RDNA 3 and later"
    OTHER = "another"


class Target(NamedTuple):
    name: str  # such as sm_90 or gfx1100

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def family(self) -> Family:
        return _family_of(self)

    @property
    def has_products(self) -> bool:
        """Whether there are tiles that suit it."""
        return self.family is not Family.OTHER

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= 89 or self.name.startswith("gfx120")


@functools.cache
def _family_of(target: Target) -> Family:
    if target.name.startswith("gfx103"):
        return Family.RDNA2
    if target.name.startswith(("gfx110", "gfx115", "gfx120")):
        return Family.RDNA3
    if target.capability == 90:
        return Family.HOPPER
    return Family.AMPERE if target.capability >= 80 else Family.OTHER


@functools.cache
def target_of(device: torch.device) -> Target:
    return Target("sm_86" if INTERPRETED else target_name(device))


def devices() -> list[torch.device]:
    if INTERPRETED:
        return [torch.device("cpu")]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def what_is_missing() -> str | None:
    if not devices():
        return "torch finds no GPU"
    if not find_spec("triton"):
        return "Triton is not installed: install the version that suits your torch"
    return None
