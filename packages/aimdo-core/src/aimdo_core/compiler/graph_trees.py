"""The CUDA graphs that torch.compile captures by itself, as with mode="reduce-overhead".

Its manager of graphs takes the pointer of every input, and captures anew when one changes. So it is
shown a token in place of each offloaded tensor, and a new token once its graph is out of date.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from aimdo_core.base.errors import CaptureError, ExhaustedError, warn_once
from aimdo_core.device.device import Recording
from aimdo_core.device.workspaces import allocating
from aimdo_core.tensor.offloaded import OffloadedTensor, wrap
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import inference_mode

Call = Callable[[list[Any]], Any]

# A capture takes as long as several calls, so each failure doubles the wait for the next.
MOST_CALLS_UNCAPTURED = 1024


class _View(NamedTuple):
    """An output that views an offloaded input, as a weight that is saved for backward does."""

    place: int
    template: torch.Tensor
    offset: int

    def of(self, inputs: list[Any]) -> OffloadedTensor:
        return wrap(inputs[self.place]._weight, self.template, self.offset)


class _Captures:
    """Those for one set of weights and sizes."""

    def __init__(self, device: torch.device, form: int) -> None:
        self._device, self.form = device, form
        self.tokens: list[torch.Tensor] = []  # old ones are kept, or their addresses would recur
        self.graphs: list[Recording] = []
        self.views: dict[int, _View] = {}
        self.calls_to_skip = self.patience = 0  # which is nothing until a capture has failed
        self._add_token()

    def _add_token(self) -> None:
        with inference_mode(False):
            self.tokens.append(torch.empty(1, device=self._device))

    def renew(self) -> None:
        while self.graphs:
            self.graphs.pop().close()
        self._add_token()

    def give_up(self) -> None:
        self.renew()
        self.calls_to_skip = self.patience
        self.patience = min(2 * self.patience + 1, MOST_CALLS_UNCAPTURED)


class _Graphed:
    """Compiled code, for calls that have offloaded tensors at these places."""

    def __init__(self, run: Call, places: Sequence[int], graphify: Callable[[Call], Call]) -> None:
        self._run, self._places = run, places
        self._graphed = graphify(self._run_for_manager)
        self._captures: dict[tuple[Any, ...], _Captures] = {}
        self._now: tuple[list[Any], _Captures] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        weights = [inputs[place] for place in self._places]
        # An id that is used again finds a graph that is out of date.
        key = (
            *[id(each._weight) for each in weights],
            *[each.storage_offset() for each in weights],
            *[each for each in inputs if type(each) is int],
        )
        captures, model = self._captures.get(key), weights[0]._weight.model
        if not captures:
            captures = self._captures[key] = _Captures(weights[0].device, model.form)
        if captures.form != model.form:
            captures.form = model.form
            captures.renew()
        if model.packing.unsettled_passes:
            return self._run(inputs)
        if captures.calls_to_skip:
            captures.calls_to_skip -= 1
            return self._run(inputs)
        shown = inputs.copy()
        for place in self._places:
            shown[place] = captures.tokens[-1]
        self._now = (inputs, captures)
        try:
            allocating.in_compiled_call = True
            outputs = self._graphed(shown)
        except (CaptureError, ExhaustedError) as error:  # which come before anything has run
            if captures.patience:
                warn_once(f"some compiled calls run without their CUDA graph: {error}")
            captures.give_up()
            return self._run(inputs)
        finally:
            self._now, allocating.in_compiled_call = None, False
        if captures.views:
            outputs = list(outputs)
            for index, view in captures.views.items():
                outputs[index] = view.of(inputs)
        inputs.clear()
        return outputs

    def _run_for_manager(self, shown: list[Any]) -> list[Any]:
        """To warm up, or to be captured."""
        assert self._now
        inputs, captures = self._now
        for place in self._places:
            shown[place] = inputs[place]
        device = inputs[self._places[0]]._weight.model.device
        if device.recording:
            captures.graphs.append(device.recording)
        device.workspaces.drop()
        try:
            allocating.in_graph_pool = True
            outputs = list(self._run(shown))
        finally:
            allocating.in_graph_pool = False
            device.workspaces.drop()  # the manager must know of all that is left in its pool
        for index, output in enumerate(outputs):
            if type(output) is OffloadedTensor:
                place = next(at for at in self._places if inputs[at]._weight is output._weight)
                template = torch.empty_strided(
                    output.shape, output.stride(), dtype=output.dtype, device="meta"
                )
                captures.views[index] = _View(place, template, int(output.storage_offset()))
                outputs[index] = None
        return outputs


def graphify(
    stock: Callable[..., Call], run: Call, static_input_idxs: Sequence[int] = (), **options: Any
) -> Call:
    """In place of the compiler's function that gives compiled code its graphs."""
    plain = stock(run, static_input_idxs, **options)
    written = set(options.get("mutated_input_idxs", ()))

    @functools.cache
    def for_places(*places: int) -> Call:
        if written.intersection(places):
            return run
        static = sorted({*static_input_idxs, *places})
        return _Graphed(run, places, lambda call: stock(call, static, **options))

    @never_compiled
    def call(inputs: list[Any]) -> Any:
        places = [at for at, each in enumerate(inputs) if type(each) is OffloadedTensor]
        return for_places(*places)(inputs) if places else plain(inputs)

    return call
