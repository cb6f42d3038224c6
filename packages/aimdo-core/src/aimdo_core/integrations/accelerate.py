"""accelerate's hooks and device maps, on which transformers and diffusers build."""

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from aimdo_core.base.errors import UsageError, warn_once
from aimdo_core.base.patching import Patch
from aimdo_core.torch_compat.internals import own_buffers, own_parameters

from .device_maps import DEVICE_MAP
from .takeover import Takeover, drop_needless_forward, home_of, is_outermost, refusal

HOOKS = "accelerate.hooks"
_HOOK, _OLD_FORWARD = "_hf_hook", "_old_forward"
# The Python modules and classes of hooks that move a whole model for each call.
WHOLE_MODEL_HOOKS = [(HOOKS, "CpuOffload")]


def _is_elsewhere(place: Any, device: torch.device) -> bool:
    if place is None or place == "disk":
        return place is not None
    if isinstance(place, int):
        return place != device.index
    place = torch.device(place)
    return place.type != device.type or (place.index or 0) != (device.index or 0)


def _flattened(hook: Any) -> list[Any]:
    if isinstance(hook, sys.modules[HOOKS].SequentialHook):
        return [each for inner in hook.hooks for each in _flattened(inner)]
    return [] if hook is None else [hook]


def _places_tensors(hook: Any) -> bool:
    kinds = [(HOOKS, "AlignDevicesHook"), *WHOLE_MODEL_HOOKS]
    return any(isinstance(hook, getattr(sys.modules.get(at), name, ())) for at, name in kinds)


def _competes(hook: Any, device: torch.device) -> bool:
    """A hook that only sends inputs to our device does not. CpuOffload has no such switch."""
    return _places_tensors(hook) and (
        getattr(hook, "offload", True) or _is_elsewhere(hook.execution_device, device)
    )


def unsent_keys(model: object) -> Any:
    """The arguments and results that transformers asks its hooks to leave where they are."""
    return getattr(model, "_skip_keys_device_placement", None)


# ---- When accelerate came first ----


def _in_ram(weights_map: Any) -> Any:
    """Asking the map itself whether it has a key would read the file."""
    return getattr(weights_map, "state_dict", weights_map)


class _Absent(NamedTuple):
    """A meta tensor, whose values a hook fetches for each call."""

    table: dict[str, Any]
    attribute: str
    weights_map: Any
    key: str

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.attribute]  # type: ignore[no-any-return]

    @property
    def on_disk(self) -> bool:
        return self.key not in _in_ram(self.weights_map)

    def origin(self) -> Hashable:
        """The same for tied weights, which accelerate has parted."""
        if self.on_disk:
            entry = self.weights_map.index[self.key]
            return entry.get("safetensors_file"), entry.get("weight_name", self.key)
        values = self.weights_map[self.key]
        return values.data_ptr(), values.shape, values.stride(), values.dtype

    def read(self) -> torch.Tensor:
        # A copy, because what comes from a file may be a mapping of it.
        values = self.weights_map[self.key].detach().to("cpu", self.tensor.dtype, copy=self.on_disk)
        is_parameter = isinstance(self.tensor, nn.Parameter)
        return nn.Parameter(values, self.tensor.requires_grad) if is_parameter else values


def _absent_under(part: nn.Module, hook: Any) -> Iterator[_Absent]:
    for prefix, owner in part.named_modules() if hook.place_submodules else [("", part)]:
        for table in (own_parameters(owner), own_buffers(owner)):
            for attribute, tensor in table.items():
                if tensor is None or not tensor.is_meta:
                    continue
                weights_map, key = hook.weights_map, f"{prefix}.{attribute}".lstrip(".")
                while hasattr(weights_map, "prefix"):
                    weights_map, key = weights_map.dataset, weights_map.prefix + key
                if type(tensor) not in (nn.Parameter, torch.Tensor):
                    raise UsageError(
                        f"accelerate has offloaded {key!r}, a {type(tensor).__name__} that aimdo "
                        "cannot rebuild: load the model with no device_map and no offloading"
                    )
                if key in _in_ram(weights_map) or key in getattr(weights_map, "index", ()):
                    yield _Absent(table, attribute, weights_map, key)


def _bring_back(absent: list[_Absent], takeover: Takeover) -> None:
    if takeover.has_checkpoint:
        absent = [each for each in absent if not each.on_disk]
    tied: dict[Hashable, list[_Absent]] = {}
    for each in absent:
        tied.setdefault((each.origin(), type(each.tensor), each.tensor.dtype), []).append(each)
    takeover.check_ram((first.tensor for first, *_ in tied.values() if first.on_disk), "accelerate")
    for group in tied.values():
        try:
            tensor = group[0].read()
        except Exception as error:  # of whatever reads the file
            raise UsageError(
                f"accelerate cannot read back {group[0].key!r} ({error}): load the model again"
            ) from error
        for each in group:
            takeover.will_change(each.table)
            each.table[each.attribute] = tensor


def _unhook(part: nn.Module, takeover: Takeover) -> None:
    hooks, attributes = sys.modules[HOOKS], vars(part)
    takeover.will_change(attributes)
    # Taken off first, because a hook that is detached moves the weights to where they once were.
    others = [hook for hook in _flattened(attributes.pop(_HOOK)) if not _places_tensors(hook)]
    stays = others or not is_outermost(part, HOOKS)
    wrapping = {name: attributes[name] for name in ("forward", _OLD_FORWARD) if name in attributes}
    hooks.remove_hook_from_module(part)
    if stays:
        attributes.update(wrapping)
        attributes[_HOOK] = hooks.SequentialHook(*others) if others else hooks.ModelHook()
    else:
        drop_needless_forward(part)


def take_over(module: nn.Module, takeover: Takeover) -> bool:
    """Returns whether accelerate had it."""
    parts = list(module.modules())
    for part in parts:  # peft would dispatch the model again by it
        places = vars(part).get(DEVICE_MAP) or {}
        if any(_is_elsewhere(place, takeover.device) for place in places.values()):
            takeover.will_change(vars(part))
            del vars(part)[DEVICE_MAP]
    if HOOKS not in sys.modules:
        return False
    hooks = [(part, hook) for part in parts for hook in _flattened(vars(part).get(_HOOK))]
    if not any(_competes(hook, takeover.device) for _, hook in hooks):
        return False
    placing = [(part, hook) for part, hook in hooks if _places_tensors(hook)]
    fetching = [(part, hook) for part, hook in placing if getattr(hook, "offload", False)]
    _bring_back([each for pair in fetching for each in _absent_under(*pair)], takeover)
    for part in dict.fromkeys(part for part, _ in placing):
        _unhook(part, takeover)
    return True


# ---- When aimdo came first ----


def _refuse_hook(module: nn.Module) -> None:
    if _HOOK not in vars(module):  # accelerate has begun to add it
        vars(module).pop(_OLD_FORWARD, None)
    raise refusal("accelerate's offloading hooks", module)


def _start_aligning(start: Callable[..., Any], hook: Any, module: nn.Module) -> Any:
    if (home := home_of(module)) and _competes(hook, home):
        _refuse_hook(module)
    return start(hook, module)


def send_to_cpu(send: Callable[..., Any], hook: Any, module: nn.Module) -> Any:
    """Also called by the next model's hook in a chain, each time that model runs."""
    if not (home := home_of(module)):
        return send(hook, module)
    if _is_elsewhere(hook.execution_device, home):
        _refuse_hook(module)
    warn_once("accelerate was to move an offloaded model to the CPU, but aimdo stays in charge")
    return module


def _add_first_hook(
    add: Callable[..., Any], module: nn.Module, hook: Any, *args: Any, **options: Any
) -> Any:
    """`cpu_offload` and `disk_offload` begin with a harmless one, and nothing has changed yet."""
    if isinstance(hook, sys.modules[HOOKS].AlignDevicesHook) and home_of(module):
        raise refusal("accelerate's offloading hooks", module)
    return add(module, hook, *args, **options)


def _dispatch(attach: Callable[..., Any], module: nn.Module, **options: Any) -> Any:
    if home := home_of(module):
        places = options["execution_device"].values()
        if any(options["offload"].values()) or any(_is_elsewhere(at, home) for at in places):
            raise refusal("accelerate's device map", module)
    return attach(module, **options)


PATCHES = (
    Patch(f"{HOOKS}:AlignDevicesHook.init_hook", _start_aligning),
    Patch(f"{HOOKS}:CpuOffload.init_hook", send_to_cpu),
    Patch("accelerate.big_modeling:add_hook_to_module", _add_first_hook),
    Patch("accelerate.big_modeling:attach_align_device_hook_on_blocks", _dispatch),
)
