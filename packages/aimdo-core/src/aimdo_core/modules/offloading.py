"""`offload` and `restore`."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from aimdo_core.backend.plugin import Plugin
from aimdo_core.base.errors import ArgumentTypeError, UsageError, logger, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import MIB, format_size
from aimdo_core.checkpoint.opening import open_checkpoint, path_of
from aimdo_core.device import sizing
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import open_device
from aimdo_core.engine.model import Model
from aimdo_core.engine.packing_policy import Policy
from aimdo_core.tensor.offloaded import OffloadedTensor, as_parameter_like, become
from aimdo_core.torch_compat.internals import (
    apply_of,
    own_buffers,
    own_parameters,
    stock_apply,
)

from . import inventory, patches, rnn
from .inventory import inner_tensors, is_wrapper, modules_of, weights_behind, weights_of
from .load_plan import LoadPlan, plan_load
from .spans import Span, check_usable, find_spans, find_tables

WORTH_A_WARNING_BYTES = 16 * MIB


def offload(
    plugin: Plugin, target: object, requested_device: object, checkpoint: object, compress: object
) -> None:
    if not isinstance(compress, bool):
        raise ArgumentTypeError(
            f"compress={compress!r} is neither True nor False: pass one of those"
        )
    modules = modules_of(target)
    path = None if checkpoint is None else path_of(checkpoint)
    homes = {weight.model.device for weight in weights_of(modules.values()) if weight.offloaded}
    if requested_device is None and homes:
        requested_device = next(iter(homes)).ordinal
    device = open_device(plugin, requested_device)
    if homes - {device}:
        raise UsageError("it is offloaded to another device: call aimdo.restore() on it first")

    with lock, torch.inference_mode(False):
        plans = {part: _prepare(part, name, path, device) for name, part in modules.items()}
        try:
            for module in list(plans):
                _offload_module(module, plans.pop(module), device)  # which frees what it read
        except BaseException:
            if path is None:  # or it would read a checkpoint into RAM that may not hold it
                restore(target)
            raise
        if compress:
            _allow_packing(modules.values())


def _allow_packing(modules: Iterable[nn.Module]) -> None:
    for model in dict.fromkeys(weight.model for weight in weights_of(modules)):
        policy = model.forms = model.forms if isinstance(model.forms, Policy) else Policy(model)
        policy.note_edit()
        policy.before_first_pass()


def _prepare(module: nn.Module, component: str, path: Path | None, device: Device) -> LoadPlan:
    """Makes every check, and changes nothing."""
    empty = check_usable(module)
    plan = LoadPlan()
    if path is not None and (empty or not component):
        plan = plan_load(module, open_checkpoint(device.library, path / component))
    elif empty:
        raise UsageError(f"{empty!r} is on the meta device: load its values, or pass checkpoint=")

    tables = find_tables(module)
    spans = _dense_spans(module) + _inner_spans(module.named_parameters())
    sizes = {span.name: span.size for span in spans if not span.is_table(tables)}
    sizing.check_room(sizes, device.limits, device.granularity)
    return plan


def _dense_spans(module: nn.Module) -> list[Span]:
    unmovable = inventory.unmovable(module)
    return find_spans(p for p in module.named_parameters() if id(p[1]) not in unmovable)


def _inner_spans(parameters: Iterable[tuple[str, torch.Tensor]]) -> list[Span]:
    return find_spans(
        (f"{name}.{inner.attribute}", inner.tensor)
        for name, parameter in parameters
        for inner in inner_tensors(parameter)
    )


def _offload_module(module: nn.Module, plan: LoadPlan, device: Device) -> None:
    root = patches.root_of(module) or patches.Root(Model(device), _restore_module)
    was_part = not patches.root_of(module) and bool(weights_of([module]))
    rnn.let_go_of_parameters(module)
    tables = find_tables(module)
    _replace(module, plan.in_memory)
    for span in plan.on_file:
        _replace(module, span.offload_into(root.model, tables))
    spans = _dense_spans(module)
    spans.reverse()
    with Progress("moving weights to RAM", sum(span.size for span in spans)) as progress:
        while spans:  # one at a time, so that a model on the GPU frees memory as it goes
            size = spans[-1].size
            _replace(module, spans.pop().offload_into(root.model, tables))
            progress.advance(size)

    for prefix, part in module.named_modules():
        if any(map(is_wrapper, own_parameters(part).values())):
            _offload_inner_tensors(part, prefix, root.model)
        if weights_behind(own_parameters(part).values()):
            patches.patch(part)
    if root.model.segments() or not was_part:
        patches.patch(module, root)
    apply_of(module)(lambda tensor: tensor.to(device.torch_device))
    device.replan(root.model)
    held = format_size(sum(segment.size for segment in root.model.segments()))
    logger.info("aimdo: offloaded %s of %s to %s", held, type(module).__name__, device.torch_device)
    _warn_of_kept(module)


def _offload_inner_tensors(part: nn.Module, prefix: str, model: Model) -> None:
    """By way of the device, because some formats repack themselves on their way there."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(model.device.torch_device)

    if weights_behind(own_parameters(part).values()):
        patches.patch(part)
    stock_apply(part, move, recurse=False)
    parameters = list(part.named_parameters(prefix, recurse=False))
    spans = _inner_spans(parameters)
    stand_ins = {id(old): new for span in spans for old, new in span.offload_into(model, set())}
    for _, parameter in parameters:
        for inner in inner_tensors(parameter):
            if id(inner.tensor) in stand_ins:
                inner.replace(stand_ins[id(inner.tensor)])


def _warn_of_kept(module: nn.Module) -> None:
    kept = inventory.kept_on_device(module)
    if sum(kept.values()) >= WORTH_A_WARNING_BYTES:
        warn_once(
            f"{format_size(sum(kept.values()))} of parameters and buffers stay on the device, such "
            f"as {max(kept, key=kept.__getitem__)!r}: aimdo.stats(model).kept_names has them all"
        )


def _replace(module: nn.Module, changes: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, values in changes:
        replacement = as_parameter_like(tensor, values)
        if become(tensor, replacement):
            continue
        for part in module.modules():
            for holder in (own_parameters(part), own_buffers(part)):
                for name, held in holder.items():
                    if held is tensor:
                        holder[name] = replacement


def restore(target: object) -> None:
    for module in modules_of(target).values():
        _restore_module(module)


def _restore_inner_tensors(part: nn.Module) -> None:
    """The way back from `_offload_inner_tensors`."""
    for parameter in own_parameters(part).values():
        for inner in inner_tensors(parameter):
            if isinstance(inner.tensor, OffloadedTensor):
                inner.replace(inner.tensor._weight.host_view(inner.tensor).to(inner.tensor.device))
    stock_apply(part, lambda tensor: tensor.cpu(), recurse=False)


def _restore_module(module: nn.Module) -> nn.Module:
    with lock, torch.inference_mode(False):
        weights = weights_of([module])
        if not weights and not patches.root_of(module):
            return module
        with Progress("reading weights", sum(weight.size for weight in weights)) as progress:
            for weight in weights:
                weight.load()  # first, since it may fail
                progress.advance(weight.size)
        for weight in weights:
            weight.model.remove(weight.segment)
        rnn.let_go_of_parameters(module)
        tensors = [tensor for tensor in module.parameters() if isinstance(tensor, OffloadedTensor)]
        _replace(module, ((tensor, tensor._weight.host_view(tensor)) for tensor in tensors))
        for part in module.modules():
            patches.unpatch(part)
            if any(map(is_wrapper, own_parameters(part).values())):
                _restore_inner_tensors(part)
        module.cpu()
        for device in {weight.model.device for weight in weights}:
            device.client_left()
    return module
