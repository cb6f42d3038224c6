"""The three settings: what `configure` chose, else the environment's value, else a default."""

import os
from dataclasses import dataclass

from .sizes import MAX_BYTES, MIB, parse_size

NAMES = ("vram_limit", "headroom", "pinned_limit")

# Covers what no hook sees: kernels being loaded, library handles, local memory.
MAX_DEFAULT_HEADROOM = 256 * MIB
DEVICE_PER_HEADROOM = 32
# Windows refuses to lock much more than half of RAM, and other programs need their share.
DEFAULT_PINNED_SHARE = 0.4 if os.name == "nt" else 0.5


@dataclass(frozen=True)
class Budget:
    """The settings as they apply to one device, in bytes."""

    vram_limit: int
    headroom: int
    pinned_limit: int
    capacity: int  # the most that aimdo could ever hold there


def resolve(chosen: dict[str, int], device_bytes: int, ram_bytes: int) -> Budget:
    values = dict(chosen)
    for name in NAMES:
        variable = f"AIMDO_{name.upper()}"
        if name not in values and os.environ.get(variable, "").strip():
            values[name] = parse_size(os.environ[variable], variable)
    limit = values.get("vram_limit", MAX_BYTES)
    capacity = min(limit, device_bytes)
    return Budget(
        vram_limit=limit,
        headroom=values.get("headroom", min(MAX_DEFAULT_HEADROOM, capacity // DEVICE_PER_HEADROOM)),
        pinned_limit=values.get("pinned_limit", int(ram_bytes * DEFAULT_PINNED_SHARE)),
        capacity=capacity,
    )
