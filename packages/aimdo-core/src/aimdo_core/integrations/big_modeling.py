"""For `aimdo run`: accelerate's own calls to place a model offload it instead.

Each is patched where it is defined, before any other module can import it from there.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aimdo_core.base.patching import Patch
from aimdo_core.modules.inventory import tensors_of
from aimdo_core.tensor.identity import own_class

from . import device_maps, inputs
from .accelerate import HOOKS
from .device_maps import gpu_asked_for, is_our_kind, is_split
from .takeover import home_of

BIG_MODELING, MODELING = "accelerate.big_modeling", "accelerate.utils.modeling"
Arguments = dict[str, Any]


def _is_filled(model: nn.Module) -> bool:
    return not any(tensor.is_meta for tensor in tensors_of([model]))


@dataclass
class Redirection:
    offload: Callable[[object, object], torch.device]  # a target, to a place
    fill: Callable[[Callable[[], nn.Module], object], None]  # runs a loader, for a place
    is_loading: Callable[[], bool]

    def _load_in_model(self, stock: Any, given: Arguments) -> None:
        model, gpu = given["model"], gpu_asked_for(given.get("device_map"))
        # A quantiser's parameters must reach the GPU to be quantised.
        if not gpu or any(map(own_class, model.parameters())):
            stock(**given)
            return

        def load() -> Any:
            stock(**given | {"device_map": {"": "cpu"}, "offload_state_dict": False})
            return model

        self.fill(load, gpu)
        if _is_filled(model):  # or another checkpoint has the rest
            self.offload(model, gpu)

    def _load_and_dispatch(self, stock: Any, given: Arguments) -> Any:
        """It calls the two others, once it has a map."""
        device_map = given.get("device_map")
        if not (isinstance(device_map, str) and (gpu := gpu_asked_for(device_map))):
            return stock(**given)
        # Had the model not fitted, it would have had hooks.
        return stock(**given | {"device_map": {"": gpu}, "force_hooks": True})

    def _dispatch(self, stock: Any, given: Arguments) -> Any:
        model, device_map, main = given["model"], given["device_map"], given.get("main_device")
        if not (gpu := gpu_asked_for(main if is_split(device_map) else None)):
            gpu = gpu_asked_for(device_map)
        if not gpu:
            return stock(**given)
        if not _is_filled(model) or (given.get("state_dict") and not home_of(model)):
            stock(**given)  # whose hooks know where the values are
        device_maps.leave_map([model], self.offload(model, gpu))
        if is_split(device_map) or given.get("force_hooks"):
            inputs.bring_inputs_and_return_outputs(model, given.get("skip_keys"))
        return model

    def _offload_layers(self, stock: Any, given: Arguments) -> Any:
        model, place, folder = (given.get(n) for n in ("model", "execution_device", "offload_dir"))
        assert model is not None
        place = next(model.parameters()).device if place is None else place
        if not is_our_kind(place):
            return stock(**given)
        has_values = given.get("state_dict") or (folder and Path(folder, "index.json").is_file())
        if has_values and not home_of(model):
            stock(**given)  # whose hooks know where they are
        self.offload(model, place)
        inputs.bring_inputs_and_return_outputs(model)
        return model

    def _offload_whole(self, stock: Any, given: Arguments) -> Any:
        model, place, hooks = given["model"], given.get("execution_device"), sys.modules[HOOKS]
        place = hooks.CpuOffload(place).execution_device
        if not is_our_kind(place):
            return stock(**given)
        self.offload(model, place)
        inputs.bring_inputs(model)
        return model, hooks.UserCpuOffloadHook(model, hooks.ModelHook())

    def _patch(self, target: str, redirect: Callable[[Any, Arguments], Any]) -> Patch:
        def call(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_loading():
                return stock(*args, **kwargs)
            return redirect(stock, dict(inspect.signature(stock).bind(*args, **kwargs).arguments))

        return Patch(target, call)

    def patches(self) -> list[Patch]:
        return [
            self._patch(f"{MODELING}:load_checkpoint_in_model", self._load_in_model),
            self._patch(f"{BIG_MODELING}:load_checkpoint_and_dispatch", self._load_and_dispatch),
            self._patch(f"{BIG_MODELING}:dispatch_model", self._dispatch),
            self._patch(f"{BIG_MODELING}:cpu_offload", self._offload_layers),
            self._patch(f"{BIG_MODELING}:disk_offload", self._offload_layers),
            self._patch(f"{BIG_MODELING}:cpu_offload_with_hook", self._offload_whole),
        ]
