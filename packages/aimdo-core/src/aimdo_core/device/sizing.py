"""Sizes for pages, the ring and staging, scaled to the limits and the models."""

from collections.abc import Sequence
from typing import NamedTuple

from aimdo_core.backend.native import TransferPlan
from aimdo_core.base.sizes import MIB, round_down, round_up

from .settings import Limits

# Mapping costs about 60 us a page whatever its size, so pages are as large as waste allows.
MAX_PAGE_BYTES = 32 * MIB
MIN_PAGES_PER_VBAR = 64
MIN_PAGES_PER_DEVICE = 256

# One weight being read, one arriving, and some slack. More only displaces resident weights:
# on FLUX, rings of 2 to 4 times the largest weight are within 2%.
RING_PER_WEIGHT = 2.25
# Small weights need many slots to hide the latency of each.
RING_FOR_SMALL_WEIGHTS = 64 * MIB
# An embedding table and an output head, or a pair of each.
MAX_OUTSIZE_WEIGHTS = 4
# So little of a model may cross the bus with nothing beside it, which leaves tensors more room.
MODEL_PER_RARE_BYTES = 32

# Two pieces for each worker. Copies near the bus's speed at 2 MiB, and reach it at 4.
MAX_STAGING_BYTES = 64 * MIB
WEIGHTS_PER_STAGING = 64


def page_bytes(vbar_bytes: int, limits: Limits, granularity: int) -> int:
    most = min(
        MAX_PAGE_BYTES, vbar_bytes // MIN_PAGES_PER_VBAR, limits.capacity // MIN_PAGES_PER_DEVICE
    )
    return granularity << max(0, (most // granularity).bit_length() - 1)


def largest_ordinary(sizes: Sequence[int]) -> int:
    """The largest weight, but for a few that dwarf the rest and must not size the ring."""
    largest = sorted(sizes, reverse=True)[: MAX_OUTSIZE_WEIGHTS + 1]
    if len(largest) <= MAX_OUTSIZE_WEIGHTS:
        return max(largest, default=0)
    return next(size for size in largest if size <= RING_PER_WEIGHT * largest[-1])


def largest_frequent(sizes: Sequence[int]) -> int:
    """Less the rare ones among the ordinary, which still fit in a ring that is sized by this."""
    ordinary_bytes, rare_bytes = largest_ordinary(sizes), sum(sizes) // MODEL_PER_RARE_BYTES
    *few, last = sorted(sizes, reverse=True)[: MAX_OUTSIZE_WEIGHTS + 1] or [0]
    for size in few:
        if size <= ordinary_bytes and (rare_bytes := rare_bytes - size) < 0:
            return size
    return last


class Demand(NamedTuple):
    """What a client needs of the ring and of staging."""

    ordinary_bytes: int = 0
    model_bytes: int = 0
    least_staging_bytes: int = 0
    least_ring_bytes: int = 0


def demand_of(sizes: Sequence[int]) -> Demand:
    return Demand(largest_frequent(sizes), sum(sizes))


def greatest(demands: Sequence[Demand]) -> Demand:
    return Demand(*map(max, zip(*demands, strict=True)))


def staging_for(model_bytes: int) -> int:
    return min(MAX_STAGING_BYTES, model_bytes // WEIGHTS_PER_STAGING)


def transfer_plan(demand: Demand, limits: Limits, granularity: int) -> TransferPlan:
    ordinary, model_bytes, least_staging, least_ring = demand
    if not ordinary:
        return TransferPlan(0, granularity, least_staging, limits.pinned_limit)
    small_share = min(limits.capacity, model_bytes) // 16
    ring = max(
        int(RING_PER_WEIGHT * ordinary), least_ring, min(RING_FOR_SMALL_WEIGHTS, small_share)
    )
    ring = min(ring, max(2 * ordinary, limits.capacity // 2))
    page = page_bytes(ring, limits, granularity)
    ring = min(round_up(ring, page), round_down(limits.capacity, page))
    staging = max(least_staging, staging_for(model_bytes))
    return TransferPlan(ring, page, staging, limits.pinned_limit)
