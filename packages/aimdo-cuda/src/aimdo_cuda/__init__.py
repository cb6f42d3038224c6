"""aimdo's plugin for NVIDIA GPUs. Nothing here is public: use the `aimdo` package."""

from pathlib import Path

from aimdo_core.plugin import Plugin, Runtime


def _make_runtime() -> Runtime:
    from aimdo_core.torch_gpu import TorchGpu

    return TorchGpu()


plugin = Plugin("cuda", "0.1.0+src", Path(__file__).with_name("libaimdo_cuda.so"), _make_runtime)
