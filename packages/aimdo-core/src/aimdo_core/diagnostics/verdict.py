"""Says what limits a model's speed, from its last pass."""

from collections.abc import Iterable
from typing import NamedTuple

from aimdo_core.backend.native import Pass
from aimdo_core.base.sizes import format_size
from aimdo_core.engine.model import Model

# Even a perfect overlap waits for the first weights of a pass.
NEGLIGIBLE_STALL = 0.05
_GRAVITY = {"fits": 0, "spill": 2}


class Verdict(NamedTuple):
    name: str | None = None
    lacking_bytes: int = 0


def judge_pass(timed: Pass, absent_bytes: int) -> Verdict:
    if not timed.duration_ns:
        return Verdict()
    if not timed.uploaded_bytes:
        return Verdict("fits")
    stalled = timed.stall_ns / timed.duration_ns
    if stalled < NEGLIGIBLE_STALL:
        return Verdict("compute")
    # At the same rate, that share fewer bytes would arrive while the GPU computes.
    lacking_bytes = min(int(timed.uploaded_bytes * stalled), absent_bytes)
    from_disk = timed.reading_ns > max(timed.staging_wait_ns, timed.stall_ns / 2)
    return Verdict("disk" if from_disk else "bus", lacking_bytes)


def judge_model(model: Model) -> Verdict:
    if model.spilled.peak_bytes:
        return Verdict("spill", model.spilled.peak_bytes)
    placement, cache = model.placement, model.experts.pool
    if cache and cache.is_short() and cache.meter.recent.missed_bytes:
        absent_bytes = placement.size - placement.resident_bytes() if placement else 0
        lacking_bytes = (
            cache.size - cache.vbar.held_bytes() + absent_bytes * model.placer.lacks_room()
        )
        return Verdict("bus", lacking_bytes)
    if not placement:
        return Verdict("fits" if cache else None)
    if in_ram := [
        s for s in model.placer.oversize() if s.work and s.slot and not s.slot.is_resident()
    ]:
        return Verdict("bus", sum(each.resident_bytes for each in in_ram))
    if not placement.is_short():
        return Verdict("fits")
    return judge_pass(placement.last_pass(), placement.size - placement.resident_bytes())


def judge(models: Iterable[Model]) -> Verdict:
    """One that spills speaks for all, or else the one that has waited longest for weights."""
    verdicts = [(judge_model(model), model.placer.totals()["stall_ns"]) for model in models]
    known = [(_GRAVITY.get(each.name, 1), ns, each) for each, ns in verdicts if each.name]
    return max(known)[2] if known else Verdict()


def in_words(name: str | None, lacking_bytes: int) -> str:
    more = f"About {format_size(lacking_bytes)} more VRAM would remove the stall."
    return {
        None: "none yet. It takes a whole pass of an offloaded model.",
        "fits": "it fits. Nothing streams.",
        "compute": "limited by compute. Streaming keeps up, so more VRAM would gain little.",
        "bus": f"limited by the bus. {more}",
        "disk": f"limited by the disk, or by reading it. {more}",
        "spill": "limited by VRAM, which has no room for all activations and caches. Up to "
        f"{format_size(lacking_bytes)} of them were in RAM in the last pass.",
    }[name]
