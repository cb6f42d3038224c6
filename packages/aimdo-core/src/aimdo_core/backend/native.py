"""The ctypes declarations of native/aimdo.h, which documents every call."""

import ctypes
from ctypes import c_char, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

from aimdo_core.base.errors import (
    AimdoError,
    BackendError,
    CaptureError,
    CheckpointError,
    DriverError,
    ExhaustedError,
    PageoutError,
    UsageError,
)

ABI_VERSION = 13
HAZARD_EPOCH, HAZARD_BEGIN, HAZARD_END, HAZARD_WORDS = range(4)

MISUSE, CLOSED, EXHAUSTED, DRIVER_FAILED, CAPTURING, UNAVAILABLE = -1, -2, -3, -4, -5, -6
FILE_FAILED, PAGEOUT_FAILED, IN_USE, OUTDATED = -7, -8, -9, -10
_ERRORS: dict[int, tuple[type[AimdoError], str]] = {
    MISUSE: (UsageError, ""),
    CLOSED: (UsageError, "; create a new one"),
    EXHAUSTED: (ExhaustedError, "; free some memory, or close models and VBARs that you hold"),
    DRIVER_FAILED: (DriverError, "; if this lasts, the GPU's context is lost: restart the process"),
    CAPTURING: (CaptureError, "; do this outside the capture"),
    UNAVAILABLE: (BackendError, "; for a diagnosis, run: aimdo doctor"),
    FILE_FAILED: (CheckpointError, ""),
    PAGEOUT_FAILED: (PageoutError, "; the log has the callback's error"),
    IN_USE: (UsageError, "; try again later"),
    OUTDATED: (CaptureError, "; capture the graph again"),
}

DRIVER_LOCKS_NO_MORE = (
    "the driver page-locks only so much RAM, as under WSL, and torch needs a share of that, so "
    "raising pinned_limit cannot help"
)
NOTICES = {
    1: "the driver would not map some memory, so the weights that needed it stream instead",
    2: "the driver would not take some memory back, so less is left for weights",
    4: "the system would not page-lock some weights, so they stream more slowly",
    8: "no page-locked staging could be set up, so uploads are several times slower",
    16: "Windows' memory budget for this GPU cannot be read, as under WSL and in virtual machines, "
    "so aimdo goes by the driver's free memory. If steps turn slow, the system is paging VRAM: "
    "raise aimdo.configure(headroom=...)",
    32: f"some weights are not page-locked, and stream more slowly: {DRIVER_LOCKS_NO_MORE}",
    64: "an allocation gave up waiting for a pageout callback, which may need the GIL or torch's "
    "allocator. The pages go once it has returned",
    128: "this GPU has no working virtual memory API, as on some vGPUs, so weights are held in "
    "plain allocations. Models run as usual, but an aimdo.VBAR never has room",
    256: "copies from page-locked memory fail, so they are repeated from ordinary memory, which is "
    "slow. Set aimdo.configure(pinned_limit=0) to save the attempt",
    512: "RAM is short, so some weights are not page-locked, and stream more slowly",
    1024: "there are too few GPU addresses to reserve more, as with AMD GPUs under WSL, so aimdo "
    "uses plain allocations instead. Models run as usual",
    2048: "this GPU has no working virtual memory API, since HIP before 7.2 on Windows unmaps the "
    "wrong memory. Models run as usual, but an aimdo.VBAR never has room: update torch",
    4096: "this GPU has no working virtual memory API, since HIP 7.14 and 7.15 on Windows can "
    "crash when they see several GPUs. Models run as usual, but an aimdo.VBAR never has room: "
    "name one GPU in HIP_VISIBLE_DEVICES, or update torch",
    8192: "this GPU has no working virtual memory API, since HIP 7.14 needs more open files than "
    "this process may have. Models run as usual, but an aimdo.VBAR never has room: raise the "
    "limit that `ulimit -Hn` shows, or update torch",
    16384: "an expandable segment could not be put in RAM, so tensors cannot begin to spill: "
    "take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF",
    32768: "no more RAM can be page-locked for tensors to spill to, so the system pages VRAM "
    "instead, which is much slower",
    65536: "RAM has no room for all the weights that stream, so some are read from the disk in "
    "every pass. More RAM or VRAM, or a smaller model, would be faster",
    131072: "a file system refuses direct reads, so weights with no room in RAM pass through the "
    "system's cache, which is slower. Keep the model on a local disk",
    262144: "RAM has no room for some weights that were written on the GPU, so they stay there and "
    "leave less VRAM for everything else. Free some RAM, or train fewer parameters",
}
# Once there is no staging, further refusals to lock tell nothing new.
REFUSED_LOCKS = 4 | 32
CAUSES = (
    "asked to by its owner",
    "torch allocated",
    "another program or library took memory",
    "a setting changed",
    "other weights needed the room",
    "another aimdo process needed its share",
)


def counters(names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint64) for name in names.split()]


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        *counters("total_bytes granularity_bytes ram_bytes held_bytes evicted_bytes"),
        *counters("hook_calls seen_bytes free_bytes"),
        ("evicted_bytes_by_cause", c_uint64 * len(CAUSES)),
    )


class DeviceTraits(ctypes.Structure):
    _fields_ = (
        *counters("integrated virtual_memory is_paged system_budget settle_ns runtime_version"),
        ("name", c_char * 256),
        ("architecture", c_char * 64),
        ("free_source", c_char * 32),
        ("runtime_path", c_char * 1024),
    )


class VbarInfo(ctypes.Structure):
    _fields_ = counters("address watermark_bytes resident_bytes evicted_bytes lacking_bytes")


class Range(ctypes.Structure):
    _fields_ = (("vbar", c_void_p), *counters("offset size"))


class TransferPlan(ctypes.Structure):
    _fields_ = counters("ring_bytes ring_page_bytes staging_bytes pinned_limit_bytes")


class TransferInfo(ctypes.Structure):
    _fields_ = counters(
        "pinned_host_bytes uploaded_bytes stall_ns repeated_bytes resent_bytes ram_is_short "
        "staging_bytes ring_bytes lease_count leases_granted copy_stream"
    )


class Pass(ctypes.Structure):
    _fields_ = counters("duration_ns stall_ns uploaded_bytes reading_ns staging_wait_ns")


class Access(IntEnum):
    """Where a lease may put a weight."""

    ANY = 0
    HOME = 1  # at its own address, even if it would stream
    ROWS = 2  # an embedding or a stack of experts may stay in RAM, for a kernel that reads few rows
    IF_ROOM = 3  # nowhere, if it would stream
    AS_HELD = 4  # the same, but it is not unpacked


class LockedBlock(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        *counters("on_device locked_bytes"),
        ("buffer", c_void_p),
        *counters("copy_bytes"),
    )


class LockedRun(ctypes.Structure):
    _fields_ = (
        ("mapping", c_void_p),
        *counters("locked_bytes"),
        ("address", c_void_p),
        *counters("on_device"),
    )


class SpillInfo(ctypes.Structure):
    _fields_ = counters("lent_bytes locked_bytes overflowed_bytes piece_bytes refusals captures")


class Move(ctypes.Structure):
    _fields_ = counters("storage other size to_ram")


class Threads(ctypes.Structure):
    _fields_ = (("ids", ctypes.POINTER(c_uint64)), *counters("count"))


class WeightSpec(ctypes.Structure):
    _fields_ = (
        *counters("source size offset"),
        ("page_locked", c_uint32),
        ("used_before", c_uint32),
        ("file", c_void_p),
        ("embedding", c_uint32),
        ("on_demand", c_uint32),
        *counters("derived_bytes writable"),
    )


class PlannerInfo(ctypes.Structure):
    _fields_ = counters("peak_bytes spanned_bytes held_bytes outliving_count break_count")


class FileSpan(ctypes.Structure):
    _fields_ = (("handle", c_int64), *counters("offset size cold"))


_P, _U = c_void_p, c_uint64
# A uint64 on a hot path: ctypes converts an int to a pointer in two thirds of the time.
_FAST_U = c_void_p
# Name: the result, then the arguments.
Signatures = dict[str, tuple[Any, ...]]
_SIGNATURES: Signatures = {
    "last_error": (c_char_p,),
    "forgo_virtual_memory": (None,),
    "neighbours_join": (None, c_int, c_char_p, _U),
    "device_open": (c_int, c_int, _P),
    "device_describe": (None, _P, _P),
    "device_identify": (None, _P, _P),
    "device_set_settle": (None, _P, _U),
    "device_take_notices": (c_uint32, _P),
    "device_set_budget": (c_int, _P, _U, _U),
    "device_set_process_limit": (c_int, _P, _U),
    "device_wait": (c_int, _P),
    "device_poll": (c_int, _P),
    "device_spare_bytes": (_U, _P),
    "device_free_bytes": (c_int64, _P),
    "device_audit": (c_int, _P),
    "shut_down": (None,),
    "hooks_install": (c_int,),
    "hooks_trust": (None, _P),
    "capture_active": (c_int,),
    "stream_is_capturing": (c_int, _P, _P),
    "waive_fences": (None, c_int),
    "vbar_create": (c_int, _P, _U, _U, _P),
    "vbar_create_movable": (c_int, _P, _U, _U, _P),
    "vbar_fault": (c_int64, _P, _FAST_U, _FAST_U),
    "vbar_unpin": (c_int, _P, _FAST_U, _FAST_U),
    "vbar_unpin_if_pinned": (c_int, _P, _FAST_U, _FAST_U),
    "vbar_hold": (c_int, _P, _U, _U),
    "vbar_check_pinned": (c_int, _P, _U, _U),
    "vbar_prioritize": (c_int, _P),
    "vbar_deprioritize": (c_int, _P),
    "vbar_set_watermark": (c_int, _P, _U),
    "vbar_set_floor": (c_int, _P, _U),
    "vbar_shed": (c_int, _P, _U),
    "vbar_list_pages": (None, _P, _P),
    "vbar_recover": (c_int, _P, _U),
    "vbar_lasting_spare_bytes": (_U, _P),
    "vbar_describe": (None, _P, _P),
    "vbar_close": (c_int, _P),
    "vbar_destroy": (c_int, _P),
    "vbar_make_brief": (c_int, _P),
    "vbar_make_writable": (c_int, _P),
    "pageout_begin": (c_int64, _P, _P),
    "pageout_end": (c_int, _P, _P),
    "pageout_serve": (c_int, _P),
    "pageout_set_patience": (None, _P, _U),
    "planner_create": (c_int, _P, _P, _P),
    "planner_enter": (c_int, _P, _U),
    "planner_leave": (c_int, _P),
    "planner_set_paused": (c_int, _P, c_int),
    "planner_follow": (c_int, _P, _P),
    "planner_abort": (None, _P),
    "planner_describe": (None, _P, _P),
    "planner_destroy": (c_int, _P),
    "available_ram_bytes": (_U,),
    "ram_set_limit": (None, _U),
    "ram_own_bytes": (_U,),
    "ram_set_callers_copies": (None, _U),
    "ram_room_for_copies": (c_int64,),
    "ram_room_for_program": (c_int64,),
    "ram_excess_bytes": (_U,),
    "ram_unlock_weights": (c_int, _P, _U),
    "disk_bytes": (_U,),
    "host_buffer_create": (c_int, _U, _P),
    "host_buffer_address": (_P, _P),
    "host_buffer_grow": (c_int, _P, _U, _U),
    "host_buffer_commit": (c_int, _P),
    "host_buffer_shrink": (c_int, _P, _U),
    "host_buffer_destroy": (None, _P),
    "host_lock": (c_int, _P, _P, _U),
    "host_unlock": (c_int, _P, _P),
    "driver_lock_limit_bytes": (_U, _P),
    "locked_block_create": (None, _P, _U, c_int, _P),
    "locked_block_unlock": (c_int, _P, _P),
    "locked_block_free": (c_int, _P, _P),
    "spill_set_limit": (None, _P, _U),
    "thread_set_in_call": (None, c_int),
    "thread_linger": (None,),
    "threads_stop_lingering": (None,),
    "thread_runs_a_model": (c_int,),
    "spill_set_key": (None, _P, ctypes.c_uint16),
    "spill_watch_thread": (None, c_int),
    "spill_is_watched": (c_int,),
    "spill_ask_for_ram": (None, c_int),
    "spill_use_pages": (None, _U),
    "spill_is_paged": (c_int, _P, _U, _U),
    "spill_release_pages": (None, _P),
    "spill_make_lockable": (c_int, _P, _U),
    "spill_is_in_ram": (c_int, _P, _U),
    "spill_describe": (None, _P, _P),
    "spill_room_bytes": (c_int64, _P),
    "spill_copy": (c_int64, _P, _U, _U, _U, _P),
    "spill_await_copy": (c_int, _P, _U, _P),
    "spill_trim": (None, _P),
    "spill_trim_idle": (None, _P, _U),
    "copy_file_to_host": (c_int, _P, _P),
    "copy_host_to_file": (c_int, _P, _P),
    "copy_host_to_device": (c_int, _P, _P, _U, _U, _P),
    "copy_file_to_device": (c_int, _P, _P, _U, _P),
    "copy_pageable_to_device": (c_int, _P, _P, _U, _U, _P),
    "copy_extent_to_device": (c_int, _P, _P, _U, _U, _U, _P),
    "copy_device_to_file": (c_int, _P, _P, _U, _P),
    "file_open": (c_int, c_char_p, _P),
    "file_join": (c_int, _P, _P, _P, _U, _P),
    "file_size": (_U, _P),
    "file_read": (c_int, _P, _P, _U, _U, _P),
    "file_handle": (c_int64, _P),
    "file_read_only_view": (_P, _P),
    "file_page_out_view": (c_int, _P),
    "file_guard": (None, _P, c_char_p),
    "file_after_fork": (None, _P),
    "file_copy_aside": (None, _P),
    "file_may_be_read_in_place": (c_int, _P, _P, c_int),
    "locked_run_create": (None, _P, _P, _U, _U, _P),
    "locked_runs_free": (c_int, _P, _P, _U),
    "file_safety_of": (c_int, _P),
    "file_spare_handle": (None, _P),
    "file_close": (None, _P),
    "file_view_create": (_P, _P, _U, _U),
    "file_view_address": (_P, _P),
    "may_be_written": (c_int, _P, _U),
    "file_view_is_unwritten": (c_int, _P),
    "file_view_detach": (c_int, _P),
    "file_view_destroy": (None, _P),
    "transfer_set_plan": (c_int, _P, _P),
    "transfer_begin_call": (None, _P),
    "transfer_order": (c_int, _P, _P, _P),
    "thread_number": (_U,),
    "transfer_abandon_operation": (None, _P),
    "transfer_abandon_thread": (None, _P, _U),
    "transfer_rest": (c_int, _P),
    "transfer_drain": (c_int, _P),
    "transfer_describe": (None, _P, _P, _P),
    "weights_create": (c_int, _P, _P, _U, _P),
    "weights_at": (_P, _P, _U),
    "weights_move": (c_int, _P, _P),
    "weights_list_resident": (_U, _P, _P),
    "weights_begin_pass": (None, _P, _P),
    "weights_end_pass": (None, _P, _P),
    "weights_describe_pass": (None, _P, _P),
    "weights_preload": (c_int, _P, _U),
    "weights_settle": (c_int, _P),
    "weights_bring_back": (c_int, _P),
    "weights_close": (c_int, _P),
    "weights_destroy": (c_int, _P),
    "weight_acquire": (c_int64, _P, _P),
    "weight_acquire_at_home": (c_int64, _P, _P),
    "weight_acquire_rows": (c_int64, _P, _P),
    "weight_acquire_if_room": (c_int64, _P, _P),
    "weight_needs_deriving": (c_int, _P),
    "weight_derive_anew": (c_int, _P),
    "weight_acquire_stored": (c_int64, _P, _P),
    "weight_mark_derived": (c_int, _P, _P),
    "weight_will_write": (c_int, _P, _U, _P),
    "weight_bring_back": (c_int, _P),
    "weight_discard": (None, _P),
    "weight_is_resident": (c_int, _P),
    "weight_needs_no_ram": (c_int, _P),
    "weight_change_to_blank": (c_int, _P, _P),
    "weight_release": (c_int, _P, _FAST_U, _P),
    "weight_ticket": (c_int64, _P, _U),
    "hazard_words": (_P,),
    "hazard_revoke": (None,),
    "weight_invalidate": (c_int, _P, _U, _U),
    "weight_change_source": (c_int, _P, _P),
    "weight_drop": (c_int, _P),
    "weights_put": (c_int, _P, _U, _P),
    "weights_trim": (c_int, _P),
    "graph_create": (c_int, _P, _P),
    "graph_begin_recording": (c_int, _P),
    "graph_end_recording": (None, _P),
    "graph_begin_launch": (c_int, _P, _P),
    "graph_next_underived": (_P, _P),
    "graph_end_launch": (c_int, _P, _P),
    "graph_close": (c_int, _P),
    "graph_destroy": (c_int, _P),
}


# No other thread may begin an operator during these.
_WITH_GIL: Signatures = {
    "threads_await_sleep": (_U, _P),
    "spill_swap": (None, _U, _U),
    "spill_move": (c_int, _P, _P, _U, _P, _U),
}


def declare(library: ctypes.CDLL, signatures: Signatures) -> None:
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"aimdo_{name}")
        function.restype, function.argtypes = result, arguments


Struct = TypeVar("Struct", bound=ctypes.Structure)


class Library(ctypes.CDLL):
    """A plugin's native library."""

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(str(path))
            version = self.aimdo_abi_version()
        except (OSError, AttributeError) as error:
            raise BackendError(f"its native library does not load: {error}") from error
        if version != ABI_VERSION:
            raise BackendError(f"it provides ABI {version}, but aimdo needs ABI {ABI_VERSION}")
        declare(self, _SIGNATURES)
        self.path = path
        words = (ctypes.c_uint64 * HAZARD_WORDS).from_address(self.aimdo_hazard_words())
        self.hazard = memoryview(words).cast("B").cast("Q")  # which is quicker to index
        self.in_use = False  # once it has opened a device
        # Keeping the GIL and converting no argument more than halves the cost of a call.
        with_gil = ctypes.PyDLL(str(path))
        self.pin_range, self.unpin_range = with_gil.aimdo_range_pin, with_gil.aimdo_range_unpin
        self.pin_weight, self.unpin_weight = with_gil.aimdo_weight_pin, with_gil.aimdo_weight_unpin
        self.pin_range.restype = self.pin_weight.restype = c_int64
        declare(with_gil, _WITH_GIL)
        self.await_sleep, self.move = with_gil.aimdo_threads_await_sleep, with_gil.aimdo_spill_move
        self.swap = with_gil.aimdo_spill_swap
        names = ("acquire", "acquire_at_home", "acquire_rows", "acquire_if_room")  # by `Access`
        self.acquire = [getattr(self, f"aimdo_weight_{name}") for name in (*names, names[-1])]

    def error(self, status: int) -> AimdoError:
        kind, remedy = _ERRORS[status]
        return kind(self.aimdo_last_error().decode(errors="replace") + remedy)

    def check(self, status: int) -> None:
        if status < 0:
            raise self.error(status)

    def call(self, name: str, *arguments: object) -> int:
        """Calls `aimdo_<name>`, and raises if it fails."""
        status: int = getattr(self, f"aimdo_{name}")(*arguments)
        self.check(status)
        return status

    def create(self, name: str, *arguments: object) -> int:
        """The same, for one whose last argument receives a new handle."""
        self.call(name, *arguments, ctypes.byref(handle := c_void_p()))
        return handle.value or 0

    def describe(self, kind: type[Struct], name: str, *arguments: object) -> Struct:
        """For one that fills in its last argument, and cannot fail."""
        getattr(self, f"aimdo_{name}")(*arguments, ctypes.byref(figures := kind()))
        return figures
