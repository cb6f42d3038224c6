"""Once a loader has ended, only weights stay tied to files. All else becomes ordinary."""

import functools
import gc
from collections.abc import Iterable

import torch
from torch import nn

from aimdo_core.memory.file import Safety
from aimdo_core.memory.file_view import view_behind
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import tensors_of
from aimdo_core.tensor.host_view import HostView, is_pending
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import is_movable
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import bare, view_like
from aimdo_core.weights.weight import Weight


def _bytes_for_others(weight: Weight) -> torch.Tensor:
    values = weight.read()
    return values.clone() if weight.is_in_ram and not weight.is_pending else values


def untie(context: LoadContext, waiting: Iterable[nn.Module]) -> None:
    """Models that are `waiting` to be offloaded keep what a writer cannot reach unannounced."""
    theirs = tensors_of(waiting)
    spared = {view_behind(bare(each).untyped_storage()) for each in theirs if is_movable(each)}
    views = context.origins.views
    for view in spared:
        if view and view.run.file.safety != Safety.UNGUARDED:
            views.discard(view)
    freed = context.unread.weights
    freed -= {each._weight for each in theirs if is_pending(each)}

    def unread() -> list[HostView]:
        """Wherever the loader has put them."""
        everything = gc.get_objects() if freed else ()
        found = (each for each in everything if type(each) is HostView)
        return [each for each in found if vars(each).get("_weight") in freed]

    if views or unread():
        gc.collect()  # or the loader's garbage would be read in too
    with inference_mode(False):
        copy_of = functools.cache(_bytes_for_others)  # so that aliases stay aliases
        for tensor in unread():
            swap_tensor(tensor, wrap_like(tensor, view_like(tensor, copy_of(tensor._weight))))
    while views:
        views.pop().detach()
