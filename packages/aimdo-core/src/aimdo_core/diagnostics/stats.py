"""What aimdo holds, and what it has moved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aimdo_core.backend.native import Library
from aimdo_core.base import background
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import Model, models_on

from . import verdict

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Sizes are bytes. docs/api.md defines each field."""

    weight_bytes: int = 0
    resident_bytes: int = 0
    saved_bytes: int = 0
    vram_bytes: int = 0
    pinned_host_bytes: int = 0
    uploaded_bytes: int = 0
    evicted_bytes: int = 0
    stall_seconds: float = 0.0
    kept_bytes: int = 0
    kept_names: tuple[str, ...] = ()
    verdict: str | None = None
    lacking_bytes: int = 0
    expert_hit_rate: float | None = None
    expert_bytes_per_pass: int = 0
    spilled_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0

    def __str__(self) -> str:
        rows = [f"{label:17}{value:>10}" for label, value in table_of(self)]
        return "\n".join([*rows, f"Verdict: {verdict.in_words(self.verdict, self.lacking_bytes)}"])


def table_of(figures: Stats) -> list[tuple[str, str]]:
    sizes = {
        "Weights": figures.weight_bytes,
        "Resident": figures.resident_bytes,
        **({"Saved by packing": figures.saved_bytes} if figures.saved_bytes else {}),
        **({"Not offloaded": figures.kept_bytes} if figures.kept_bytes else {}),
        "VRAM held": figures.vram_bytes,
        **({"Tensors in RAM": figures.spilled_bytes} if figures.spilled_bytes else {}),
        "Page-locked RAM": figures.pinned_host_bytes,
        "RAM held": figures.ram_bytes,
        **({"Read from disk": figures.disk_bytes} if figures.disk_bytes else {}),
        "Uploaded so far": figures.uploaded_bytes,
        "Evicted so far": figures.evicted_bytes,
    }
    rows = [(label, format_size(size)) for label, size in sizes.items()]
    if figures.expert_hit_rate is not None:
        rows.append(("Expert hits", f"{figures.expert_hit_rate:.1%}"))
        rows.append(("Misses a pass", format_size(figures.expert_bytes_per_pass)))
    return [*rows, ("Stalled so far", f"{figures.stall_seconds:.2f} s")]


def _of_device(device: Device) -> Counter[str]:
    info, transfers = device.info(), device.transfers()
    figures = sum((client.figures() for client in device.clients), Counter[str]())
    # These also count the ring, staging, and clients that are gone.
    figures["vram_bytes"], figures["evicted_bytes"] = info.held_bytes, info.evicted_bytes
    figures["pinned_host_bytes"] = transfers.pinned_host_bytes + transfers.staging_bytes
    figures["uploaded_bytes"] = transfers.uploaded_bytes + device.bypassed_bytes
    figures["stall_ns"] = transfers.stall_ns
    return figures


def _of_spilling(device: Device) -> Counter[str]:
    """Tensors belong to no model, so each model is given its device's."""
    figures = device.spilled()
    return Counter(
        spilled_bytes=figures.spilled_bytes,
        pinned_host_bytes=figures.locked_bytes,
        stall_ns=int(figures.waited_seconds * 1e9),
    )


def _of_process(library: Library) -> Counter[str]:
    """Models share the budget for RAM, and may share files, so each is given the whole."""
    return Counter(ram_bytes=library.aimdo_ram_own_bytes(), disk_bytes=library.aimdo_disk_bytes())


def _kept(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, int]]:
    kept = []
    for component, module in modules:
        from aimdo_core.modules.inventory import kept_on_device  # needs torch

        sizes = kept_on_device(module)
        kept += [(f"{component}.{name}".lstrip("."), size) for name, size in sizes.items()]
    return sorted(kept, key=lambda named: -named[1])


def _roots(models: Iterable[Model]) -> list[nn.Module]:
    """The modules that were offloaded, and still are."""
    modules = (model.module() for model in models if model.module)
    return [module for module in modules if module is not None]


def collect(target: object) -> Stats:
    if any(map(models_on, open_devices())):
        from aimdo_core.modules.orphans import wait_until_freed  # needs torch

        wait_until_freed()
    background.catch_up()
    with lock:
        models = {model for device in open_devices() for model in models_on(device)}
        roots = _roots(models)
        for model in models:
            model.experts.count_misses()
        if target is None:
            parts = [_of_device(device) for device in open_devices()]
            kept = _kept(("", module) for module in roots)
        else:
            from aimdo_core.modules.inventory import weights_of  # needs torch
            from aimdo_core.modules.targets import modules_of

            modules = modules_of(target)
            models = {weight.model for weight in weights_of(modules.values())}
            parts = [model.figures() for model in models]
            offloaded = parts or any(module in roots for module in modules.values())
            kept = _kept(modules.items() if offloaded else ())
        limit = verdict.judge(models)
        traffic = [cache.meter.recent for model in models if (cache := model.experts.pool)]
    devices = open_devices() if target is None else {model.device for model in models}
    parts += map(_of_spilling, devices)
    parts += map(_of_process, {device.library for device in devices})
    read_bytes = sum(each.read_bytes for each in traffic)
    missed_bytes = sum(each.missed_bytes for each in traffic)
    figures = sum(parts, Counter[str]())
    return Stats(
        stall_seconds=figures.pop("stall_ns", 0) / 1e9,
        kept_bytes=sum(size for _, size in kept),
        kept_names=tuple(name for name, _ in kept),
        verdict=limit.name,
        lacking_bytes=limit.lacking_bytes,
        expert_hit_rate=1 - missed_bytes / read_bytes if read_bytes else None,
        expert_bytes_per_pass=missed_bytes,
        **figures,
    )
