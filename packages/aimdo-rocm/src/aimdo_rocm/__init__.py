"""aimdo's plugin for AMD GPUs. Nothing here is public: use the `aimdo` package."""

from aimdo_core import VERSION
from aimdo_core.backend.plugin import Plugin, library_beside, torch_gpu

# By the start of the gfx target; the first match counts.
_GENERATIONS = {
    "gfx908": "CDNA 1",
    "gfx90a": "CDNA 2",
    "gfx90": "GCN 5",
    "gfx94": "CDNA 3",
    "gfx95": "CDNA 4",
    "gfx101": "RDNA 1",
    "gfx103": "RDNA 2",
    "gfx110": "RDNA 3",
    "gfx115": "RDNA 3.5",
    "gfx120": "RDNA 4",
}


def _generation(target: str) -> str | None:
    return next((name for start, name in _GENERATIONS.items() if target.startswith(start)), None)


def _runtime_name(version: int) -> str:
    return f"HIP {version // 10_000_000}.{version // 100_000 % 100}.{version % 100_000}"


plugin = Plugin("rocm", VERSION, library_beside(__file__), torch_gpu, _runtime_name, _generation)
