"""What aimdo holds, and what it has moved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import janitor
from .device import Device, lock, open_devices

if TYPE_CHECKING:
    from torch import nn

    from .model import Model


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Sizes are bytes. docs/api.md defines each field."""

    weight_bytes: int = 0
    resident_bytes: int = 0
    vram_bytes: int = 0
    pinned_host_bytes: int = 0
    uploaded_bytes: int = 0
    evicted_bytes: int = 0
    stall_seconds: float = 0.0
    kept_bytes: int = 0
    kept_names: tuple[str, ...] = ()


def _of_device(device: Device) -> Counter[str]:
    info, transfers = device.info(), device.transfers()
    return Counter(
        weight_bytes=sum(weight.size for model in device.models for weight in model.weights()),
        resident_bytes=transfers.resident_bytes + sum(vbar.resident_bytes for vbar in device.vbars),
        vram_bytes=info.held_bytes,
        pinned_host_bytes=transfers.pinned_host_bytes + transfers.staging_bytes,
        uploaded_bytes=transfers.uploaded_bytes + device.bypassed_bytes,
        evicted_bytes=info.evicted_bytes,
        stall_ns=transfers.stall_ns,
    )


def _of_model(model: Model) -> Counter[str]:
    figures = model.running_totals()
    figures["weight_bytes"] = sum(weight.size for weight in model.weights())
    if model.placement:
        transfers = model.placement.transfers()
        figures["resident_bytes"] = transfers.resident_bytes
        figures["vram_bytes"] = model.placement.residency().resident_bytes
        figures["pinned_host_bytes"] = transfers.pinned_host_bytes
    return figures


def _kept(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, int]]:
    kept = []
    for component, module in modules:
        from .inventory import kept_on_device  # needs torch

        sizes = kept_on_device(module)
        kept += [(f"{component}.{name}".lstrip("."), size) for name, size in sizes.items()]
    return sorted(kept, key=lambda named: -named[1])


def _roots(models: Iterable[Model]) -> list[nn.Module]:
    """The modules that were offloaded, and still are."""
    modules = (model.module() for model in models if model.module)
    return [module for module in modules if module is not None]


def collect(target: object) -> Stats:
    janitor.catch_up()
    with lock:
        roots = _roots(model for device in open_devices() for model in device.models)
        if target is None:
            parts = [_of_device(device) for device in open_devices()]
            kept = _kept(("", module) for module in roots)
        else:
            from .inventory import modules_of, weights_of  # needs torch

            modules = modules_of(target)
            parts = [_of_model(model) for model in {w.model for w in weights_of(modules.values())}]
            offloaded = parts or any(module in roots for module in modules.values())
            kept = _kept(modules.items() if offloaded else ())
    figures = sum(parts, Counter[str]())
    return Stats(
        stall_seconds=figures.pop("stall_ns", 0) / 1e9,
        kept_bytes=sum(size for _, size in kept),
        kept_names=tuple(name for name, _ in kept),
        **figures,
    )
