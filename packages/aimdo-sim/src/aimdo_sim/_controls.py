"""The controls that tests use, as native/sim.h declares them."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_uint64, c_void_p

from aimdo_core.backend.native import Signatures, counters, declare
from aimdo_core.base.sizes import parse_size

DEFAULT_CAPACITY = "1GiB"

_CONTROLS: Signatures = {
    "sim_set_capacity": (None, c_uint64),
    "sim_add_second_card": (None, c_uint64),
    "sim_share": (None, c_char_p),
    "sim_describe": (None, c_void_p),
    "sim_allocate_unseen": (c_int, c_uint64),
    "sim_free": (None, c_uint64),
    "sim_delay_refusals": (None, c_uint64),
    "sim_fail": (None, c_char_p, c_uint64, c_uint64, c_int),
    "sim_limit_locks": (None, c_uint64),
    "sim_create_stream": (c_void_p,),
    "sim_delay_stream": (None, c_void_p, c_uint64),
    "sim_download": (c_int, c_void_p, c_uint64, c_uint64, c_void_p),
    "sim_wait_for_stream": (None, c_void_p),
    "sim_begin_graph": (None, c_void_p),
    "sim_end_graph": (c_void_p,),
    "sim_launch_graph": (c_int, c_void_p, c_void_p),
    "sim_destroy_graph": (None, c_void_p),
}


class SimInfo(ctypes.Structure):
    _fields_ = counters(
        "capacity_bytes used_bytes locked_host_bytes "
        "reservations fences violations injected_failures loose_locks call_count "
        "second_capacity_bytes second_used_bytes second_call_count "
        "lock_limit_bytes refused_locks allocated_host_bytes"
    )


def power_on(controls: ctypes.CDLL) -> None:
    declare(controls, _CONTROLS)
    capacity = os.environ.get("AIMDO_SIM_VRAM", "").strip() or DEFAULT_CAPACITY
    controls.aimdo_sim_set_capacity(parse_size(capacity, "AIMDO_SIM_VRAM"))


def describe(controls: ctypes.CDLL) -> SimInfo:
    info = SimInfo()
    controls.aimdo_sim_describe(ctypes.byref(info))
    return info
