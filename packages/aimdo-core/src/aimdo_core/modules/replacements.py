"""Offloads the tensors that take the place of offloaded ones."""

import functools
from typing import Any

import torch
from torch import nn

from aimdo_core.tensor.identity import own_class
from aimdo_core.tensor.offloaded import is_dense, is_movable
from aimdo_core.torch_compat.internals import (
    PRUNING_MASK,
    inference_mode,
    own_buffers,
    own_parameters,
)

from . import additions, orphans, overrides
from .converter import Converter, spans_to_take
from .inventory import is_wrapper
from .records import RECORD, Fingerprint, Record, root_of
from .spans import find_spans


def take_in_replacements(module: nn.Module, loaded: bool = False) -> None:
    """Plain tensors stay where they were put, as `functional_call` does that for a moment. So do
    buffers, which a model may replace in every pass, unless `loaded`."""
    root = root_of(module)
    if not (root and (fingerprint := root.fingerprint)):
        return
    with root.model.lock, inference_mode(False):
        buffers = dict(module.named_buffers(remove_duplicate=False))
        tensors = dict(module.named_parameters(remove_duplicate=False)) | buffers
        new = {name: t for name, t in tensors.items() if fingerprint.ids.get(name, id(t)) != id(t)}
        # A layer may also swap a small parameter for a large one of another name.
        bereft = {name.rpartition(".")[0] for name in fingerprint.ids.keys() - tensors.keys()}
        renamed = {
            n for n in tensors.keys() - fingerprint.ids.keys() if n.rpartition(".")[0] in bereft
        }
        new |= {name: tensors[name] for name in tensors if name in renamed}
        replacements = {n: new[n] for n in new if n in fingerprint.offloaded_names or n in renamed}
        lasting = {n for n, t in replacements.items() if isinstance(t, nn.Parameter)}
        lasting.update(buffers if loaded else ())
        passing = [n for n, t in replacements.items() if t.is_meta or n not in lasting]
        if len(passing) < len(replacements):
            named = {tensor: name for name, tensor in replacements.items() if name not in passing}
            _offload_replacements(Converter(module, root.model), named, new.keys() - set(passing))
        added = (n for n in tensors.keys() - fingerprint.ids.keys() if n not in buffers)
        prefixes = {name.rpartition(".")[0] for name in added}
        additions.note(root, {prefix: module.get_submodule(prefix) for prefix in prefixes})
        additions.take_in_additions(module, root)
        root.fingerprint = Fingerprint(module, frozenset(passing))
        root.model.device.replan(root.model.demand)
    orphans.free_orphans()


def _offload_replacements(
    converter: Converter, named: dict[torch.Tensor, str], new: set[str]
) -> None:
    module, device = converter.module, converter.model.device
    converter.take_shared(named)
    for span in spans_to_take(((name, t) for t, name in named.items() if is_dense(t)), device):
        converter.take(span, as_alias=span.tensors[0].device == device.torch_device)
    for prefix in {name.rpartition(".")[0] for name in new}:
        part = module.get_submodule(prefix)
        converter.take_quantised(part, prefix)
        # The small tensors of a state dict that was assigned from the CPU.
        converter.move_the_rest(part, recurse=False)


def _take_in_at_once(part: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """At once, for libraries that make a new weight on the device for every layer in turn.

    compressed-tensors deletes the old one, and uses another name. torchao quantises a new one, and
    so does peft to merge an adapter. Others may share memory, and so are taken in as additions.
    """
    record: Record | None = vars(part).get(RECORD)
    if not record or parameter is None or not (is_movable(parameter) or is_wrapper(parameter)):
        return
    table, is_quantised = own_parameters(part), own_class(parameter) or is_wrapper(parameter)
    if name in table:
        former = record.offloaded.get(name) if is_quantised else None
    else:
        former = next((each for key, each in record.offloaded.items() if key not in table), None)
    if not former or not (model := former.model()) or parameter.device != model.device.torch_device:
        return
    prefix = former.name.rpartition(".")[0]
    with model.lock, inference_mode(False):
        if is_quantised:
            table[name] = parameter
            Converter(part, model).take_as_they_are(part, prefix)
            return
        for span in find_spans([(f"{prefix}.{name}".lstrip("."), parameter)]):
            Converter(part, model).take(span, as_alias=True)


def _take_in_folded(part: nn.Module, name: str, buffer: torch.Tensor | None) -> Any:
    """`remove_parametrizations` makes the weight a buffer, if that needs no gradients just then.
    Pruning adds a mask that is as large."""
    record: Record | None = vars(part).get(RECORD)
    table, pruned = own_buffers(part), name.removesuffix(PRUNING_MASK)
    former = record.offloaded.get(pruned) if record and name not in table else None
    if not former or buffer is None or not is_dense(buffer) or buffer.requires_grad:
        return None
    if not (model := former.model()) or buffer.device != model.device.torch_device:
        return None
    with model.lock, inference_mode(False):
        table[name] = buffer
        for span in spans_to_take([(former.name + name[len(pruned) :], buffer)], model.device):
            Converter(part, model).take(span, as_alias=True)
        overrides.install(part)
    return own_buffers(part).get(name)


@functools.cache
def watch_for_replacements() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_take_in_at_once)
    nn.modules.module.register_module_buffer_registration_hook(_take_in_folded)
