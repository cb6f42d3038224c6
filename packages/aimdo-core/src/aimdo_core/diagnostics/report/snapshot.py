"""All that the report shows, copied at one moment."""

import weakref
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from aimdo_core.backend.native import CAUSES
from aimdo_core.device import spill
from aimdo_core.device.device import Device, lock
from aimdo_core.device.history import Sample
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import Model, models_on, observers

from .. import stats, verdict

# Evictions of one cause that are no further apart than this are one event.
EVENT_SECONDS = 1.0
REMEMBERED_MODELS = 16


class Layer(NamedTuple):
    name: str
    size: int
    state: str  # resident, streamed, routed or unused
    stored_bytes: int


@dataclass
class Eviction:
    began: float
    ended: float
    cause: str
    size: int


@dataclass(frozen=True)
class ModelView:
    name: str
    layers: list[Layer]
    verdict: verdict.Verdict


@dataclass(frozen=True)
class DeviceView:
    name: str
    total_bytes: int
    samples: list[Sample]
    evictions: list[Eviction]
    models: list[ModelView]
    spilled: spill.Figures


@dataclass(frozen=True)
class Snapshot:
    figures: stats.Stats
    devices: list[DeviceView]


def _evictions(samples: list[Sample]) -> list[Eviction]:
    events, latest = [], dict[str, Eviction]()
    for before, after in pairwise(samples):
        totals = zip(
            CAUSES, before.evicted_bytes_by_cause, after.evicted_bytes_by_cause, strict=True
        )
        for cause, then, now in totals:
            if now <= then:
                continue
            event = latest.get(cause)
            if not event or after.seconds - event.ended > EVENT_SECONDS:
                event = latest[cause] = Eviction(after.seconds, after.seconds, cause, 0)
                events.append(event)
            event.ended = after.seconds
            event.size += now - then
    return events


def _view_model(model: Model) -> ModelView:
    resident, layers = model.dense.resident_segments(), []
    for segment in model.segments.in_order():
        used = segment.work or segment.uses or segment.heat
        state = "resident" if segment in resident else "streamed" if used else "unused"
        state = "routed" if segment.cached else state
        layers.append(Layer(segment.name, segment.size, state, segment.resident_bytes))
    module = model.module() if model.module else None
    name = model.title if module is None else type(module).__name__
    return ModelView(name, layers, verdict.judge_model(model))


_remembered: dict[weakref.ref[Model], tuple[Device, ModelView]] = {}


def _remember(model: Model) -> None:
    if (view := _view_model(model)).layers:
        _remembered[weakref.ref(model)] = model.device, view
    if len(_remembered) > REMEMBERED_MODELS:
        del _remembered[next(iter(_remembered))]


def remember_models() -> None:
    """For a report at the end of a program, which may have deleted them by then."""
    observers[:] = [_remember]


def _gone_from(device: Device) -> list[ModelView]:
    return [
        replace(view, name=f"{view.name} (no longer offloaded)")
        for reference, (home, view) in _remembered.items()
        if home is device and not ((model := reference()) and model.segments)
    ]


def _view_device(device: Device) -> DeviceView:
    samples = device.history.samples()
    name = f"Device {device.ordinal}: {device.traits().name.decode(errors='replace')}"
    models = [view for view in map(_view_model, models_on(device)) if view.layers]
    models += _gone_from(device)
    models.sort(key=lambda view: -sum(layer.size for layer in view.layers))
    evictions = _evictions(samples)
    return DeviceView(name, device.total_bytes, samples, evictions, models, device.spilled())


def take() -> Snapshot:
    figures = stats.collect(None)
    with lock:
        devices = [_view_device(device) for device in open_devices()]
    if not figures.verdict and (models := [each for view in devices for each in view.models]):
        name, lacking_bytes = models[0].verdict
        figures = replace(figures, verdict=name, lacking_bytes=lacking_bytes)
    return Snapshot(figures, devices)
