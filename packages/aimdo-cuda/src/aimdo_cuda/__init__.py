"""aimdo's plugin for NVIDIA GPUs. Nothing here is public: use the `aimdo` package."""

from aimdo_core import VERSION
from aimdo_core.backend.plugin import Plugin, library_beside, torch_gpu


def _runtime_name(version: int) -> str:
    return f"CUDA driver {version // 1000}.{version % 1000 // 10}"


plugin = Plugin("cuda", VERSION, library_beside(__file__), torch_gpu, _runtime_name)
