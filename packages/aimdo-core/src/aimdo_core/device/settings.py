"""The settings: what `configure` chose, else the environment's value, else a default."""

import contextlib
import os
from dataclasses import dataclass
from fractions import Fraction

from aimdo_core.base.errors import ArgumentTypeError, UsageError
from aimdo_core.base.sizes import MAX_BYTES, MIB, parse_percentage, parse_size

NAMES = ("vram_limit", "headroom", "pinned_limit", "ram_limit")
# Bytes, a share of the device, or a switch.
Value = int | Fraction

# Covers what no hook sees: kernels being loaded, library handles, local memory. Half would gain
# 1%, but a new thread's cuBLAS handle alone takes 64 MiB.
MAX_DEFAULT_HEADROOM = 256 * MIB
DEVICE_PER_HEADROOM = 32
# Where the system pages VRAM, no allocation fails to warn us, and paging costs seconds.
HEADROOM_FACTOR_WITH_PAGING = 2
# Without hooks it must hold all that torch allocates between two polls.
FREE_PER_BLIND_HEADROOM = 8
MAX_SETTLE_MS = 1000
# Windows refuses to lock much more than half of RAM, and other programs need their share.
DEFAULT_PINNED_SHARE = 0.4 if os.name == "nt" else 0.5


@dataclass(frozen=True)
class Limits:
    """The settings as they apply to one device, in bytes."""

    vram_limit: int
    headroom: int
    pinned_limit: int
    spill_limit: int  # the most that tensors may page-lock
    ram_limit: int  # for the whole process
    capacity: int  # the most that aimdo could ever hold there
    spill: bool

    def on_spilling(self) -> tuple[str, int]:
        """The setting that bounds the RAM of tensors, and its value."""
        if self.ram_limit < self.spill_limit:
            return "ram_limit", self.ram_limit
        return "pinned_limit", self.spill_limit


def check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}={value!r} is neither True nor False: pass one of those")
    return value


def parse(setting: str, value: object, name: str) -> Value:
    """`name` says in an error whose value this was."""
    if setting == "spill":
        return check_switch(setting, value)
    if setting == "vram_limit" and isinstance(value, str) and "%" in value:
        return parse_percentage(value, name)
    return parse_size(value, name)


def resolve(
    chosen: dict[str, Value],
    device_bytes: int,
    ram_bytes: int,
    is_paged: bool = False,
    blind_headroom: int = 0,
) -> Limits:
    given = dict(chosen)
    for name in NAMES:
        variable = f"AIMDO_{name.upper()}"
        if name not in given and os.environ.get(variable, "").strip():
            given[name] = parse(name, os.environ[variable], variable)
    values = {
        name: value if isinstance(value, int) else int(value * device_bytes)
        for name, value in given.items()
    }
    limit = values.get("vram_limit", MAX_BYTES)
    capacity = min(limit, device_bytes)
    headroom = min(MAX_DEFAULT_HEADROOM, capacity // DEVICE_PER_HEADROOM)
    if is_paged:
        headroom *= HEADROOM_FACTOR_WITH_PAGING
    pinned_limit = values.get("pinned_limit", int(ram_bytes * DEFAULT_PINNED_SHARE))
    # Tensors cannot do without, so by default only the budget for RAM bounds them, where it may.
    may_lock_more = "pinned_limit" not in values and not is_paged and os.name != "nt"
    return Limits(
        vram_limit=limit,
        headroom=values.get("headroom", max(headroom, blind_headroom)),
        pinned_limit=pinned_limit,
        spill_limit=ram_bytes if may_lock_more else pinned_limit,
        ram_limit=values.get("ram_limit", MAX_BYTES),
        capacity=capacity,
        spill=bool(values["spill"]) if "spill" in values else _switch("AIMDO_SPILL"),
    )


def settle_ns() -> int | None:
    """How long fresh mappings must rest, if the user has overridden the plugin's choice."""
    text = os.environ.get("AIMDO_SETTLE_MS", "").strip()
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= MAX_SETTLE_MS:
            return round(float(text) * 1e6)
    raise UsageError(
        f"AIMDO_SETTLE_MS={text!r} is not a delay: give milliseconds, from 0 to {MAX_SETTLE_MS}"
    )


def _switch(variable: str) -> bool:
    text = os.environ.get(variable, "").strip()
    if text not in ("", "0", "1"):
        raise UsageError(f"{variable}={text!r} is unknown: give 0 to do without it, or 1")
    return text != "0"


def virtual_memory_wanted() -> bool:
    return _switch("AIMDO_VIRTUAL_MEMORY")
