"""The two ways to lease weights: `run_leased` for one operator, and `hold` for longer.

Both take a callable, since Ctrl-C can skip the exit of a `with` block.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from aimdo_core.backend.exhaustion import device_exhausted
from aimdo_core.backend.native import Access, TransferInfo
from aimdo_core.base.errors import AimdoError, ExhaustedError, warn_once
from aimdo_core.base.interrupts import Result
from aimdo_core.base.sizes import format_size, round_up
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.engine.held_leases import end_own_watches
from aimdo_core.engine.lease import Lease, release_all
from aimdo_core.engine.model import models_on

from .materialising import close_materialised, for_operators, give_up_leases, this_thread
from .weight import Weight

# How long to wait for other threads' leases, each of which lasts for one operation.
PATIENCE_SECONDS = 30.0


Leases = dict[Weight, Lease]


def run_leased(
    weights: list[Weight],
    use: Callable[[Leases], Result],
    access: Access = Access.ANY,
    *,
    for_dispatch: bool = False,
    may_copy: bool = False,
) -> Result:
    """`use` gets no lease for a weight that is no longer offloaded, or that `access` rules out.
    If it `may_copy` them, it gets none when tensors have left no room."""
    try:
        if for_dispatch and this_thread.materialised:
            leases = _lease_unless_materialised(weights)
        elif len(weights) == 1 and not access and (lease := weights[0].try_lease()):  # for speed
            result = use({weights[0]: lease})
            lease.release()
            return result
        else:
            leases = lease_all(weights, access, may_copy=may_copy or for_dispatch)
        result = use(leases)
        release_all(leases.values())
    except BaseException:
        for device in {weight.model.device for weight in weights}:
            abandon_operation(device)
        raise
    return result


def hold(device: Device, take: Callable[[Leases], Result]) -> Result:
    """`take` takes leases for later, which it may put in its argument. If it fails, they end."""
    leases: Leases = {}
    try:
        return take(leases)
    except BaseException:
        leases.clear()
        abandon_operation(device)
        raise


def abandon_operation(device: Device) -> None:
    """Follows any failure between a lease and its release. Ctrl-C can come just as the native
    call returns, so only the core knows for sure what this thread holds."""
    check_not_forked()
    with suppress(AimdoError):
        give_up_leases()
    device.library.aimdo_transfer_abandon_operation(device.handle)


def abandon_thread(device: Device) -> None:
    """The same for the leases behind its raw pointers too."""
    check_not_forked()
    with suppress(AimdoError):
        close_materialised()
    end_own_watches(device)
    with lock:
        for model in models_on(device):
            model.placer.pointers.forget_own()
    device.library.aimdo_transfer_abandon_thread(
        device.handle, device.library.aimdo_thread_number()
    )


def release_own_pointers(device: Device) -> None:
    with lock:
        for model in models_on(device):
            model.placer.pointers.release_own()


def _lease_unless_materialised(weights: list[Weight]) -> Leases:
    found = {weight: real for weight in weights if (real := for_operators(weight))}
    leases = lease_all([weight for weight in weights if weight not in found], may_copy=True)
    if all(this_thread.materialised.get(weight) is real for weight, real in found.items()):
        return {**leases, **found}
    release_all(leases.values())  # one has given way to the others
    return lease_all(weights, may_copy=True)


def lease_all(
    weights: list[Weight], access: Access = Access.ANY, *, may_copy: bool = False
) -> Leases:
    """Together, once they have room. If it raises, the caller must abandon the operation."""
    before, deadline, has_spilled = None, 0.0, False
    while True:
        leases: Leases = {}
        for weight in weights:
            if lease := weight.try_lease(access):
                leases[weight] = lease
            elif weight.offloaded and access < Access.IF_ROOM:
                break
        else:
            return leases
        # Holding none while we wait keeps two threads from starving each other.
        release_all(leases.values())
        give_up_leases()
        device = weight.model.device
        release_own_pointers(device)
        if device.captures_this_stream():
            raise no_room_in_a_graph(weights)
        if before is None:
            deadline = time.monotonic() + PATIENCE_SECONDS
            device.runtime.empty_cache()
        elif device.spilling and not has_spilled:
            has_spilled = True
            device.spilling.make_room(_mapped_bytes(device, weights))
        elif not may_come_free(before, device, len(leases)) or time.monotonic() > deadline:
            if not (may_copy and _may_spill(device, weights)):
                raise _no_room(weights)
            warn_once(
                "tensors that cannot move fill the device, so some weights are copied for each "
                "use, which is slow: raise headroom, or use a smaller batch"
            )
            return {}
        else:
            time.sleep(0.001)
        before = device.transfers()


def _mapped_bytes(device: Device, weights: list[Weight]) -> int:
    page_bytes = device.page_bytes(device.limits.capacity)
    return sum(round_up(each.size, page_bytes) for each in weights)


def _may_spill(device: Device, weights: list[Weight]) -> bool:
    """A copy is a tensor, so it finds room in the gaps of torch's cache, or in RAM. It must not
    get round `vram_limit`."""
    size = _mapped_bytes(device, weights)
    return bool(device.limits.spill) and device.info().held_bytes + size <= device.limits.vram_limit


def may_come_free(before: TransferInfo, device: Device, own_leases: int = 0) -> bool:
    """Whether another thread's lease, or its pin on a cache, may have been in the way at any time
    since those figures."""
    leases = before.lease_count + device.transfers().leases_granted - before.leases_granted
    caches = (model.experts.pool for model in models_on(device))
    return leases != own_leases or any(cache and cache.vbar.held_bytes() for cache in caches)


def no_room_in_a_graph(weights: list[Weight]) -> ExhaustedError:
    advice = weights[0].model.device.locking_advice()
    return _no_room(weights, f"a graph streams only from page-locked RAM ({advice}). Otherwise ")


def _no_room(weights: list[Weight], remedy: str = "") -> ExhaustedError:
    device = weights[0].model.device
    names = ", ".join(repr(weight.name) for weight in weights)
    size = format_size(sum(weight.size for weight in weights))
    limited = device.limits.vram_limit < device.total_bytes
    remedy += f"raise vram_limit ({format_size(device.limits.vram_limit)}), " if limited else ""
    reason = device.spilling.why_nothing_spilled() if device.spilling else None
    return device_exhausted(
        f"no room on the device for {names} ({size}), even with every other weight evicted: "
        f"{remedy}free some tensors, or unpin VBAR ranges" + (f". {reason}" if reason else "")
    )
