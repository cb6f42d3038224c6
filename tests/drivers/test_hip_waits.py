"""Before HIP 7.14, mapping a page waits for the default stream. tests/real_hip shares these."""

from functools import partial

import aimdo

from .hip_calls import LongKernel
from .hip_tensors import NativeTensor
from .rig import GIB, PAGE, Weights
from .scenario import Without, scenario

AHEAD = "transfer/map_ahead.c"


def mapping_waits(rig):
    return rig.hip.release < (7, 14)


def check_it_waits_out_of_the_way(rig, function, *others):
    """While the function waits to map, torch allocates, and so do any others run."""
    calls = [lambda: NativeTensor(rig.runtime.torch, PAGE), *others]
    with LongKernel(rig) as kernel:
        for _ in range(2):  # the second comes while the first is waiting
            kernel.check_wait(mapping_waits(rig), function)
            assert all(map(kernel.lets_pass, calls))


@scenario(
    Without("waiting unlocked", "residency/fault.c", "if (would_wait(pages, how))", "if (0)"),
    vendor="rocm",
    options=[{}, {"version": 71700000}],
)
def test_fault_that_waits_for_a_kernel_keeps_no_allocation_waiting(rig):
    vbar = aimdo.VBAR(PAGE)
    check_it_waits_out_of_the_way(rig, lambda: vbar.fault(0, PAGE), rig.poll)
    assert vbar.resident_bytes == PAGE
    rig.hip.write(vbar.address, b"bytes")
    assert rig.hip.read(vbar.address, 5) == b"bytes"


@scenario(
    Without(
        "waiting before a lease", AHEAD, "wait_unlocked(weight->set->transfer, scope)", "scope"
    ),
    vendor="rocm",
)
def test_lease_that_waits_for_a_kernel_keeps_no_other_lease_waiting(rig):
    resident, absent = Weights(rig, streaming=False), Weights(rig, streaming=False)
    stream, seen = rig.create_stream(), []
    assert resident.arrive_intact(2)
    check_it_waits_out_of_the_way(
        rig,
        lambda: seen.extend(absent.queue_reads(stream)),
        lambda: resident.queue_reads(stream),
    )
    assert absent.match(seen, stream)


@scenario(Without("mapping ahead", AHEAD, "map_set(weight);", ";"), vendor="rocm")
def test_one_wait_serves_all_of_a_model(rig):
    weights, stream, kernel = Weights(rig, streaming=False), rig.create_stream(), LongKernel(rig)
    seen, used = [], rig.used_bytes
    with kernel:
        kernel.check_wait(mapping_waits(rig), lambda: seen.extend(weights.queue_reads(stream, [0])))
    with kernel:
        assert kernel.lets_pass(lambda: seen.extend(weights.queue_reads(stream, range(1, 8))))
    assert weights.match(seen, stream)
    assert rig.used_bytes >= used + weights.vbar.size


@scenario(
    Without("mapping only spare room", "residency/fault.c", "!is_spare(pages) ||", ""),
    vendor="rocm",
)
def test_mapping_ahead_keeps_to_the_budget(rig):
    aimdo.configure(vram_limit=16 * PAGE)
    other = aimdo.VBAR(12 * PAGE)
    rig.fill(other)
    weights, stream = Weights(rig, streaming=False), rig.create_stream()
    with LongKernel(rig) as kernel:
        kernel.check_wait(mapping_waits(rig), weights.queue_reads, stream, [0])
    mapped = 4 if mapping_waits(rig) else 1
    assert (other.resident_bytes, weights.vbar.resident_bytes) == (12 * PAGE, mapped * PAGE)
    assert weights.arrive_intact(2)


@scenario(
    Without("prompt prefetch", "transfer/lease.c", "map_would_wait(weight))", "0)"),
    Without("prompt preload", "transfer/lease.c", "map_would_wait(weight);", "0;"),
    vendor="rocm",
)
def test_neither_prefetch_nor_preload_waits_for_a_kernel(rig):
    weights, stream = Weights(rig, count=16, streaming=False), rig.create_stream()
    preload, mapped = partial(rig.library.aimdo_weights_preload, weights.table, GIB), 12
    assert weights.vbar.fault(0, mapped * PAGE)
    with LongKernel(rig) as kernel:
        assert kernel.lets_pass(weights.queue_reads, stream, range(mapped))
        assert kernel.lets_pass(preload)
    while preload():
        pass
    assert weights.vbar.resident_bytes == weights.vbar.size
    assert weights.arrive_intact()
