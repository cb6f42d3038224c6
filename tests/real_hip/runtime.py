"""What a ROCm build of torch is to the plugin: it loads HIP, allocates and captures."""

import os
import sys
from pathlib import Path

from aimdo_sim._host_compute import HostCompute
from drivers.hip_tensors import NativeTensor
from fake_driver.names import library_names
from fake_driver.runtime import load, torch_calls_of

ORDINAL = 0


class RealHipRuntime(HostCompute):
    def __init__(self):
        folder, names = Path(os.environ["REAL_HIP"]), library_names("rocm", windows=False)
        self.hip = load((folder / "runtime.so").resolve())
        self.torch = torch_calls_of(load(folder / names[role]) for role in ("c10", "torch"))

    def ordinals(self):
        return [ORDINAL]

    def resolve(self, device):
        torch = sys.modules.get("torch")
        return ORDINAL, torch and torch.device("cpu")

    def identity(self, ordinal):
        return None

    def prepare(self, ordinal, library):
        pass

    def provoke_allocation(self, ordinal, unused_stream):
        NativeTensor(self.torch, 1).free()

    def reserved_bytes(self, ordinal):
        return 0

    def idle_cache_bytes(self, ordinal):
        return 0

    def empty_cache(self):
        pass
