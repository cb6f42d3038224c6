"""Once a loader has ended, only weights stay tied to files. All else becomes ordinary."""

import gc
from collections.abc import Iterable

from torch import nn

from aimdo_core.memory.file import Safety
from aimdo_core.memory.file_view import view_behind
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import own_tensors
from aimdo_core.tensor.host_view import HostView
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import is_movable
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import bare

from .pending import LayerScanner


def untie(context: LoadContext, scanner: LayerScanner, waiting: Iterable[nn.Module]) -> None:
    """Models that are `waiting` to be offloaded keep what a writer cannot reach unannounced."""
    theirs = [each for model in waiting for part in model.modules() for each in own_tensors(part)]
    spared = {view_behind(bare(each).untyped_storage()) for each in theirs if is_movable(each)}
    views, ids = context.origins.views, set(map(id, theirs))
    for view in spared:
        if view and view.run.file.safety != Safety.UNGUARDED:
            views.discard(view)

    def unread() -> list[HostView]:
        tensors = (tensor for layer in scanner.layers() for tensor in own_tensors(layer))
        return [each for each in tensors if type(each) is HostView and id(each) not in ids]

    if views or unread():
        gc.collect()  # or the loader's garbage would be read in too
    with inference_mode(False):
        for tensor in unread():
            weight = getattr(tensor, "_weight", None)  # a tied one comes twice
            if weight and weight.model is context.pending:
                swap_tensor(tensor, wrap_like(tensor, weight.host_view(tensor)))
    while views:
        views.pop().detach()
