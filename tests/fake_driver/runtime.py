"""What a GPU build of torch is to a plugin: it loads the driver, allocates and captures.

FAKE_DRIVER_OPTIONS is a JSON object of fields of `State`, and of the keys in DEFAULTS.
"""

import contextlib
import ctypes
import json
import os
import sys
import threading
import types
from ctypes import c_int, c_uint64, c_void_p
from pathlib import Path

from aimdo_core.backend.native import counters
from aimdo_core.backend.runtime import parse_device
from aimdo_core.base.errors import UsageError
from aimdo_sim._controls import power_on
from aimdo_sim._host_compute import HostCompute

from .allocators import ALLOCATORS
from .names import library_names

WINDOWS = os.name == "nt"
ORDINAL = 1
DEFAULTS = {
    "allocator": "native",
    # In the order of loading. The decoy's name ranks first, and torch uses the other.
    "rocm_libraries": ["decoy_7", "driver", "c10", "torch"],
    "cuda_libraries": ["driver", "torch", "c10"],
    "dxgi": True,
    "nvml": True,
}
MACHINES = {
    "rocm": {"version": 70253211, "gfx": 0x1201, "lossy_ns": 2_000_000},
    "cuda": {"version": 13000, "locks_read_only": not WINDOWS},
}
TORCH_CALLS = {
    "torch_init": (),
    "torch_malloc": (c_uint64,),
    "torch_malloc_async": (c_uint64,),
    "torch_allocate": (c_void_p, c_uint64, c_int, c_void_p),
    "torch_free": (c_uint64, c_int, c_void_p),
    "torch_trim": (),
    "torch_create": (c_uint64, c_void_p),
    "torch_release": (c_uint64,),
    "torch_reserve": (c_uint64, c_void_p),
    "torch_map": (c_uint64, c_uint64, c_uint64),
    "torch_unmap": (c_uint64, c_uint64),
    "torch_pin": (c_uint64, c_uint64),
    "torch_begin_capture": (c_void_p,),
    "torch_begin_branch": (c_void_p,),
    "torch_end_capture": (c_void_p,),
    "torch_keep_capture": (c_void_p, c_void_p),
    "torch_launch_graph": (c_void_p,),
}


class State(ctypes.Structure):
    _fields_ = counters(
        "version gfx integrated no_virtual_memory tcc wrong_luid locks_read_only locked_offset "
        "lossy_ns stubborn_leak "
        "phantom_bytes budget_bytes dedicated_bytes desktop_bytes usage_lags address_bytes "
        "shared_pages misplaced_unmap other_gpu_hidden unjoined own_bytes peak_spilled_bytes "
        "pool_reserved_bytes pool_used_bytes spent_address_bytes blocking_uploads lagging_bytes "
        "host_page_bytes non_coherent_bytes"
    )


def load(path):
    if WINDOWS:
        return ctypes.CDLL(str(path))
    # ctypes would bind every import at once, and torch's libraries are bound lazily.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = c_void_p
    handle = dlopen(os.fsencode(path), os.RTLD_LAZY)
    return ctypes.CDLL(str(path), handle=handle)


def torch_calls_of(libraries):
    calls = types.SimpleNamespace()
    for library in libraries:
        for name in filter(lambda name: hasattr(library, name), TORCH_CALLS):
            getattr(library, name).argtypes = TORCH_CALLS[name]
            setattr(calls, name, getattr(library, name))
    return calls


class FakeDriverRuntime(HostCompute):
    def __init__(self):
        self.vendor = vendor = os.environ["AIMDO_BACKEND"]
        options = DEFAULTS | MACHINES[vendor] | json.loads(os.getenv("FAKE_DRIVER_OPTIONS", "{}"))
        # Most tests have less memory than a few chunks of HIP 7's pool, so they get its older one.
        os.environ.setdefault("DEBUG_HIP_MEM_POOL_VMHEAP", "0")
        folder, names = Path(os.environ["FAKE_DRIVER"]), library_names(vendor, WINDOWS)
        libraries = [load(folder / names[role]) for role in options[f"{vendor}_libraries"]]
        self.torch = torch_calls_of(libraries)

        self.controls = next(each for each in libraries if hasattr(each, "fake_free"))
        self.controls.fake_free.argtypes = [c_uint64]
        power_on(self.controls)
        self.state = State.in_dll(self.controls, "fake_driver")
        for name in options.keys() - DEFAULTS.keys():
            getattr(self.state, name)
            setattr(self.state, name, options[name])
        if WINDOWS and options["dxgi"]:
            load(folder / "dxgi.dll").attach(c_void_p(self.controls._handle))
        if WINDOWS and options["nvml"] and vendor == "cuda":
            load(folder / "nvml.dll")

        self.shared_name, self._live_bytes = None, 0
        self._lock = threading.RLock()  # torch's allocator lock
        self._capture_stream = self.controls.aimdo_sim_create_stream()
        self.allocator = ALLOCATORS[options["allocator"]](self)

    def ordinals(self):
        return [ORDINAL]

    def resolve(self, device):
        if "torch" not in sys.modules:
            return ORDINAL, None
        if parse_device(device, "cpu") not in (None, 0, ORDINAL):
            raise UsageError(f"device={device!r} does not exist")
        return ORDINAL, sys.modules["torch"].device("cpu")

    def identity(self, ordinal):
        return self.shared_name

    def prepare(self, ordinal, library):
        getattr(self.torch, "torch_init", int)()

    def provoke_allocation(self, ordinal, unused_stream):
        with self._lock, contextlib.suppress(AttributeError):  # if torch's part is not loaded
            self.empty_cache()
            self.allocate(1)
            self.free(1)
            self.empty_cache()

    def reserved_bytes(self, ordinal):
        return self._live_bytes + self.allocator.idle_bytes

    def idle_cache_bytes(self, ordinal):
        return self.allocator.idle_bytes

    def empty_cache(self):
        with self._lock:
            self.allocator.empty_cache()

    def allocate(self, size):
        with self._lock:
            if not self.allocator.try_allocate(size):
                self.empty_cache()
                if not self.allocator.try_allocate(size):
                    torch = sys.modules.get("torch")
                    raise (torch.OutOfMemoryError if torch else RuntimeError)(f"no room for {size}")
            self._live_bytes += size

    def free(self, size):
        with self._lock:
            self._live_bytes -= size
            self.allocator.free(size)

    def set_capturing(self, capturing):
        call = self.torch.torch_begin_capture if capturing else self.torch.torch_end_capture
        assert call(self._capture_stream) == 0, "the capture was invalidated"
