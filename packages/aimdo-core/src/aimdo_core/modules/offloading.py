"""Checks modules, and then offloads them."""

from pathlib import Path

from torch import nn

from aimdo_core.base.errors import UsageError, logger, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import format_size
from aimdo_core.checkpoint.opening import open_checkpoint
from aimdo_core.device.device import Device
from aimdo_core.engine.model import Model

from . import additions, inventory, orphans, overrides, unread
from .converter import WORTH_A_WARNING_BYTES, Converter, LoadContext, dense_spans
from .inventory import weights_of
from .load_plan import LoadPlan, plan_load
from .records import Fingerprint, Root, root_of
from .replacements import take_in_replacements, watch_for_replacements
from .restoring import move_to_cpu, restore
from .spans import check_usable


def convert(
    modules: dict[str, nn.Module], path: Path | None, device: Device, context: LoadContext | None
) -> None:
    orphans.free_orphans()
    watch_for_replacements()
    additions.watch_for_additions()
    plans = {part: _prepare(part, name, path, device) for name, part in modules.items()}
    is_from_files = path or context or any(map(unread.unread_in, modules.values()))
    try:
        for module in modules.values():
            root = root_of(module) or Root(Model(device), move_to_cpu, take_in_replacements)
            with root.model.lock:  # popping frees what the plan read
                _offload_into(root, Converter(module, root.model, context), plans.pop(module))
    except BaseException:
        if not is_from_files:  # or it would read files that RAM may not hold
            restore(list(modules.values()))
        raise


def _prepare(module: nn.Module, component: str, path: Path | None, device: Device) -> LoadPlan:
    """Makes every check, and changes nothing."""
    empty = check_usable(module)
    plan = LoadPlan()
    if path is not None and (empty or not component):
        plan = plan_load(module, open_checkpoint(device.library, path / component, module), device)
    elif empty:
        raise UsageError(f"{empty!r} is on the meta device: load its values, or pass checkpoint=")
    return plan


def _offload_into(root: Root, converter: Converter, plan: LoadPlan) -> None:
    device, module = root.model.device, converter.module
    was_part = not root_of(module) and bool(weights_of([module]))
    unread.before_offloading(module)
    converter.take_pending()
    converter.take_shared([*module.parameters(), *module.buffers()])
    converter.replace(plan.in_memory)
    plan.in_memory.clear()
    for span in plan.on_file:
        converter.take(span)
    spans = dense_spans(module, device)
    spans.reverse()
    with Progress("moving weights to RAM", sum(span.size for span in spans)) as progress:
        while spans:  # one at a time, so that a model on the GPU frees memory as it goes
            size = spans[-1].size
            converter.take(spans.pop())
            progress.advance(size)

    for prefix, part in module.named_modules():
        converter.take_quantised(part, prefix)
    for part in module.modules():
        if any(map(inventory.weights_behind, inventory.originals_in(part).values())):
            overrides.install(part)
    if root.model.segments or not was_part:
        overrides.install(module, root)
    converter.move_the_rest(module)
    root.fingerprint = Fingerprint(module)
    device.replan(root.model.demand)
    held = format_size(sum(segment.size for segment in root.model.segments.in_order()))
    logger.info("aimdo: offloaded %s of %s to %s", held, type(module).__name__, device.torch_device)
    _warn_of_kept(module)


def _warn_of_kept(module: nn.Module) -> None:
    kept = inventory.kept_on_device(module)
    if sum(kept.values()) >= WORTH_A_WARNING_BYTES:
        warn_once(
            f"{format_size(sum(kept.values()))} of tensors stay on the device, such "
            f"as {max(kept, key=kept.__getitem__)!r}: aimdo.stats(model).kept_names has them all"
        )
