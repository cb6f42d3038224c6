"""aimdo's plugin for NVIDIA GPUs. Nothing here is public: use the `aimdo` package."""

from aimdo_core.backend.plugin import Plugin, library_beside, torch_gpu


def _runtime_name(version: int) -> str:
    return f"CUDA driver {version // 1000}.{version % 1000 // 10}"


plugin = Plugin("cuda", "0.1.0+src", library_beside(__file__), torch_gpu, _runtime_name)
