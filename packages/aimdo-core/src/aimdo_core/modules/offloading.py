"""`offload` and `restore`."""

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import nn

from aimdo_core.backend.plugin import Plugin
from aimdo_core.base.errors import ArgumentTypeError, UsageError, logger, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import MIB, format_size
from aimdo_core.checkpoint.opening import open_checkpoint, path_of
from aimdo_core.device import sizing
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device
from aimdo_core.engine.model import Model
from aimdo_core.engine.packing_policy import Policy
from aimdo_core.sources.mapped import MappedFiles
from aimdo_core.tensor.host_view import HostView
from aimdo_core.tensor.identity import become, dressed_like
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense, wrap
from aimdo_core.torch_compat.internals import (
    apply_of,
    own_buffers,
    own_parameters,
    stock_apply,
)

from . import inventory, orphans, patches
from .inventory import inner_tensors, is_wrapper, weights_behind, weights_of
from .load_plan import LoadPlan, plan_load
from .records import Census, Root, root_of
from .spans import Span, check_usable, find_spans, find_tables
from .targets import modules_of

WORTH_A_WARNING_BYTES = 16 * MIB


def offload(
    plugin: Plugin, target: object, requested_device: object, checkpoint: object, compress: object
) -> None:
    if not isinstance(compress, bool):
        raise ArgumentTypeError(
            f"compress={compress!r} is neither True nor False: pass one of those"
        )
    modules = modules_of(target)
    if checkpoint is not None and isinstance(target, (list, tuple)):
        raise UsageError("a checkpoint fills one model or pipeline: offload each with its own")
    path = None if checkpoint is None else path_of(checkpoint)
    homes = {weight.model.device for weight in weights_of(modules.values()) if weight.offloaded}
    if requested_device is None and homes:
        requested_device = next(iter(homes)).ordinal
    device = open_device(plugin, requested_device)
    if homes - {device}:
        raise UsageError("it is offloaded to another device: call aimdo.restore() on it first")

    orphans.free_orphans()
    with torch.inference_mode(False):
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
        with model.lock:
            policy.note_edit()
            policy.before_first_pass()


def _prepare(module: nn.Module, component: str, path: Path | None, device: Device) -> LoadPlan:
    """Makes every check, and changes nothing."""
    empty = check_usable(module)
    plan = LoadPlan()
    if path is not None and (empty or not component):
        plan = plan_load(module, open_checkpoint(device.library, path / component, module))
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
    root = root_of(module) or Root(Model(device), _restore_module, _take_in_replacements)
    with root.model.lock:
        _offload_into(root, module, plan)


def _offload_into(root: Root, module: nn.Module, plan: LoadPlan) -> None:
    device = root.model.device
    was_part = not root_of(module) and bool(weights_of([module]))
    _replace(module, _shared_weights(module.parameters(), device))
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
    apply_of(module)(partial(_move, device.torch_device, MappedFiles()))
    root.census = Census(module)
    device.replan(root.model)
    held = format_size(sum(segment.size for segment in root.model.segments()))
    logger.info("aimdo: offloaded %s of %s to %s", held, type(module).__name__, device.torch_device)
    _warn_of_kept(module)


def _shared_weights(
    parameters: Iterable[torch.Tensor], device: Device
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """For those that were assigned from an offloaded model's state dict."""
    for view in [each for each in parameters if isinstance(each, HostView)]:
        weight = view._weight
        shared = weight.offloaded and weight.model.device is device
        yield view, wrap(weight, view) if shared else weight.host_view(view)


def _take_in_replacements(module: nn.Module) -> None:
    """Offloads the parameters that have taken the place of offloaded ones.

    New names stay where their user put them. So do plain tensors, which `functional_call` puts
    there for a moment.
    """
    root = root_of(module)
    if not (root and (census := root.census)):
        return
    device = root.model.device
    with root.model.lock, torch.inference_mode(False):
        new = {
            name: tensor
            for name, tensor in (
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            )
            if census.ids.get(name, id(tensor)) != id(tensor)
        }
        successors = {name: new[name] for name in new if name in census.offloaded_names}
        passing = [n for n, t in successors.items() if not isinstance(t, nn.Parameter) or t.is_meta]
        if len(passing) < len(successors):
            _offload_successors(module, root, {n: t for n, t in new.items() if n not in passing})
        root.census = Census(module, frozenset(passing))
        device.replan(root.model)
    orphans.free_orphans()


def _offload_successors(module: nn.Module, root: Root, new: dict[str, torch.Tensor]) -> None:
    assert root.census
    model, tables = root.model, find_tables(module)
    named = {t: name for name, t in new.items() if name in root.census.offloaded_names}
    _replace(module, _shared_weights(named, model.device))
    for span in find_spans((name, tensor) for tensor, name in named.items()):
        on_device = span.tensors[0].device == model.device.torch_device
        _replace(module, span.offload_into(model, tables, as_alias=on_device))
    move = partial(_move, model.device.torch_device, MappedFiles())
    for prefix in {name.rpartition(".")[0] for name in new}:
        part = module.get_submodule(prefix)
        if any(map(is_wrapper, own_parameters(part).values())):
            _offload_inner_tensors(part, prefix, model)
        if weights_behind(own_parameters(part).values()):
            patches.patch(part)
        # The small tensors of a state dict that was assigned from the CPU.
        apply_of(part)(move, False)


def _move(device: torch.device, files: MappedFiles, tensor: torch.Tensor) -> torch.Tensor:
    """Where the device's memory is the host's, moving alone would leave a tensor in its file."""
    if tensor.is_meta:
        return tensor
    return tensor.to(device, copy=is_dense(tensor) and files.holds(tensor.untyped_storage()))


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
        replacement = dressed_like(tensor, values)
        if become(tensor, replacement):
            continue
        warn_once(
            "autocast has copies of some parameters, so they are replaced by new ones, which an "
            "earlier optimiser does not train: offload and restore outside the autocast block."
        )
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
    weights = weights_of([module])
    if not weights and not root_of(module):
        return module
    with ExitStack() as locks, torch.inference_mode(False):
        for model in sorted({weight.model for weight in weights}, key=id):
            locks.enter_context(model.lock)
            if model.calls - {threading.get_ident()}:
                raise UsageError(
                    "another thread is running this model: let its call end before you restore it"
                )
        with Progress("reading weights", sum(weight.size for weight in weights)) as progress:
            for weight in weights:
                weight.load()  # first, since it may fail
                progress.advance(weight.size)
        for weight in weights:
            weight.model.remove(weight.segment)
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
