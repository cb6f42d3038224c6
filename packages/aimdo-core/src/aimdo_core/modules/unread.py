"""A module that has moved to the CPU, and whose weights are still in their files.

They are pending, as a loader's are: saving or offloading the module leaves them there. When it is
called, compiled or traced, they are read, and it is an ordinary module from then on.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from aimdo_core.base.errors import UsageError, warn_once
from aimdo_core.base.patching import Patch
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import format_size
from aimdo_core.memory.file import NO_NOTICE, Safety
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.parts import runs_of
from aimdo_core.sources.source import Source
from aimdo_core.tensor.host_view import HostView, is_pending, unread_view_of
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph
from aimdo_core.weights.weight import State, Weight

from . import overrides
from .forwards import Forward, compiles_whole
from .inventory import attached_in, own_tensors, tensors_of, weights_behind, weights_of
from .records import RECORD
from .replacer import Replacer

_lock = threading.RLock()  # several threads may make the first call


def _ties_the_file(source: Source) -> bool:
    """Whether a writer would be refused, or would cost the model its weights."""
    stored = source.stored if isinstance(source, Derived) else source
    runs = runs_of(stored) if isinstance(stored, Extent) else []
    is_unguarded = any(run.file.safety == Safety.UNGUARDED for run in runs)
    return is_unguarded or sys.platform == "win32"


def weights_to_leave(module: nn.Module) -> set[Weight]:
    """A tensor of a quantiser's class needs memory, and so do those that belong to it."""
    tensors = tensors_of([module])
    weights = {each._weight for each in tensors if type(each) is OffloadedTensor}
    others = [each for each in tensors if type(each) is not OffloadedTensor]
    others += [inner.tensor for part in module.modules() for inner in attached_in(part)]
    weights.difference_update(weights_behind(others))
    for weight in weights:
        weight.notice_raw_writes()
    weights = {w for w in weights if w.state is State.ON_HOST and not w.source.original.takes_ram}
    tying = [weight for weight in weights if _ties_the_file(weight.source.original)]
    size = sum(weight.size for weight in tying)
    if tying and tying[0].model.device.system_has_ram_for(2 * size):
        reason = "a file in use cannot be written to" if sys.platform == "win32" else NO_NOTICE
        warn_once(
            f"moving a model to the CPU reads {format_size(size)} of weights into RAM, because "
            f"{reason}. It need not be moved to be saved, or to make room on the device"
        )
        weights.difference_update(tying)
    return weights


def leave_in_files(module: nn.Module, tensors: Iterable[Any]) -> None:
    """Each gets a new weight, since after a move no tensor from before is the module's."""
    successors: dict[Weight, Weight] = {}

    def unread(tensor: Any) -> HostView:
        if (old := tensor._weight) not in successors:
            source = old.source.original
            new = successors[old] = Weight(old.model, old.name, source, old.role, [tensor])
            new.is_pending = True
            new.model.remove(new.segment)
        return unread_view_of(successors[old], tensor)

    Replacer(module).replace((tensor, unread(tensor)) for tensor in tensors)


def unread_in(module: nn.Module) -> list[HostView]:
    return [each for each in (*module.parameters(), *module.buffers()) if is_pending(each)]


def _stop_waiting(module: nn.Module) -> None:
    for part in module.modules():
        if (record := vars(part).get(RECORD)) and record.is_unread:
            overrides.remove(part)


def read_in(module: nn.Module) -> None:
    with _lock:
        tensors = unread_in(module)
        with Progress("reading weights", sum(each.nbytes for each in tensors)) as progress:
            for tensor in tensors:
                tensor.become_ordinary()
                progress.advance(tensor.nbytes)
        if not internals.compile_context():  # whose guards will look for our patches
            _stop_waiting(module)


def _reading_first(part: weakref.ref[nn.Module], forward: Forward) -> Forward:
    @internals.run_while_tracing
    @never_compiled
    def read() -> None:
        """Older compilers can give it no module."""
        if (module := part()) is not None:
            read_in(module)

    @starts_no_graph
    def reading(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        read()
        return forward(module, *args, **kwargs)

    return reading


def wait_for_a_call(module: nn.Module) -> None:
    for part in module.modules() if unread_in(module) else ():
        # torch.compile would treat its own containers differently, if it met them patched.
        is_root = part is module and not compiles_whole(part)
        if is_root or any(map(is_pending, own_tensors(part))):
            overrides.install_on_unread(part, partial(_reading_first, weakref.ref(part)))


def before_offloading(module: nn.Module) -> None:
    _stop_waiting(module)
    tensors = [each for each in unread_in(module) if not each._weight.segment.in_model]
    for tensor in tensors:
        if tensor._weight.is_in_ram:
            tensor.become_ordinary()
    leave_in_files(module, filter(is_pending, tensors))


def _read_first(stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, nn.Module):
        read_in(module)
    return stock(module, *args, **kwargs)


def _refuse_export(stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, nn.Module) and weights_of([module]):
        raise UsageError(
            "an exported program holds its weights, so an offloaded model cannot be exported: call "
            "aimdo.restore(model) first, and export it on the CPU or on a device that it fits"
        )
    return stock(module, *args, **kwargs)


PATCHES = (
    *(Patch(target, _read_first) for target in internals.TAKERS_OF_PARAMETERS),
    Patch(internals.EXPORT, _refuse_export),
)
