"""`offload` and `restore`."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from . import patches, sizing
from .adoption import find_spans
from .device import Device, lock, open_device
from .errors import ArgumentTypeError, UsageError
from .model import Model
from .plugin import Plugin
from .tensor import OffloadedTensor, as_parameter_like, become
from .weight import Weight


def modules_of(target: object) -> list[nn.Module]:
    if isinstance(target, nn.Module):
        return [target]
    components = getattr(target, "components", None)
    parts = components.values() if isinstance(components, Mapping) else ()
    modules = [part for part in parts if isinstance(part, nn.Module)]
    if not modules:
        raise ArgumentTypeError(
            f"cannot work on a {type(target).__name__}: pass a torch.nn.Module, "
            "or a pipeline with modules in its `components`"
        )
    return modules


def weights_of(modules: Iterable[nn.Module]) -> list[Weight]:
    tensors = (tensor for module in modules for tensor in module.parameters())
    weights = (tensor._weight for tensor in tensors if isinstance(tensor, OffloadedTensor))
    return list(dict.fromkeys(weights))


def offload(plugin: Plugin, target: object, requested_device: object) -> None:
    modules = modules_of(target)
    homes = {weight.model.device for weight in weights_of(modules) if weight.offloaded}
    if requested_device is None and homes:
        requested_device = next(iter(homes)).ordinal
    device = open_device(plugin, requested_device)
    if homes - {device}:
        raise UsageError("it is offloaded to another device: call aimdo.restore() on it first")

    with lock, torch.inference_mode(False):
        for module in modules:
            sizes = {span.name: span.size for span in find_spans(module)}
            sizing.check_room(sizes, device.budget, device.granularity)
        try:
            for module in modules:
                _offload_module(module, device)
        except BaseException:
            restore(target)
            raise
        device.replan()


def _offload_module(module: nn.Module, device: Device) -> None:
    spans = find_spans(module)
    root = patches.root_of(module)
    if spans or not weights_of([module]):
        root = root or patches.Root(Model(device), _restore_module)
        while spans:  # one at a time, so that a model on the GPU frees memory as it goes
            _replace(module, spans.pop(0).adopt(root.model))

    for part in module.modules():
        if any(isinstance(tensor, OffloadedTensor) for tensor in part._parameters.values()):
            patches.patch(part)
    if root:
        patches.patch(module, root)
    module._apply(lambda tensor: tensor.to(device.torch_device))  # type: ignore[no-untyped-call]


def _replace(module: nn.Module, changes: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for parameter, values in changes:
        replacement = as_parameter_like(parameter, values)
        if become(parameter, replacement):
            continue
        for part in module.modules():
            for name, held in part._parameters.items():
                if held is parameter:
                    part._parameters[name] = replacement  # type: ignore[assignment]


def restore(target: object) -> None:
    for module in modules_of(target):
        _restore_module(module)


def _restore_module(module: nn.Module) -> nn.Module:
    with lock, torch.inference_mode(False):
        weights = weights_of([module])
        if not weights and not patches.root_of(module):
            return module
        for weight in weights:
            weight.model.remove(weight)
        tensors = [tensor for tensor in module.parameters() if isinstance(tensor, OffloadedTensor)]
        _replace(module, ((tensor, tensor._weight.host_view(tensor)) for tensor in tensors))
        for part in module.modules():
            patches.unpatch(part)
        module.cpu()
        for device in {weight.model.device for weight in weights}:
            device.model_left()
    return module
