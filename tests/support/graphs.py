"""Graphs on the simulator and on a GPU, and a model whose work both can capture."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from aimdo_core.base import patching
from aimdo_core.compiler import cuda_graphs
from aimdo_core.tensor.launching import launch, launch_generated
from aimdo_core.tensor.offloaded import OffloadedTensor

from .cards import SimCard


class SimGraph:
    """As torch.cuda.CUDAGraph. It captures `Reader`'s work, and what is put in `host_work`."""

    host_work = None  # during a capture

    def __init__(self, card):
        self.card, self.handle = card, None

    def capture_begin(self):
        SimGraph.host_work = self.host_work = []
        self.card.runtime.set_capturing(True)
        self.card.controls.aimdo_sim_begin_graph(None)

    def capture_end(self):
        SimGraph.host_work = None
        self.handle = self.card.controls.aimdo_sim_end_graph()
        self.card.runtime.set_capturing(False)
        assert self.handle

    def replay(self):
        assert self.card.controls.aimdo_sim_launch_graph(self.handle, None) == 0
        for work in self.host_work:
            work()

    def reset(self):
        self.card.controls.aimdo_sim_destroy_graph(self.handle)


def patch_as_a_graph(kind):
    patching.install(replace(patch, owner=kind) for patch in cuda_graphs.PATCHES)


patch_as_a_graph(SimGraph)


@contextmanager
def capturing(card):
    if not isinstance(card, SimCard):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return
    graph = SimGraph(card)
    graph.capture_begin()
    try:
        yield graph
    finally:
        graph.capture_end()


class Manager:
    """As torch's: it warms up once, and captures whenever a static input has a new address."""

    def __init__(self, card):
        self.card, self.graphs = card, {}

    def __call__(self, run, static, **options):
        warm = []

        def call(inputs):
            assert OffloadedTensor not in map(type, inputs)
            key = tuple(inputs[place].data_ptr() for place in static)
            if not warm:
                warm.append(True)
                return run(inputs)
            if key not in self.graphs:
                with capturing(self.card) as graph:
                    outputs = run(inputs)
                assert OffloadedTensor not in map(type, outputs)
                self.graphs[key] = graph, outputs
            self.graphs[key][0].replay()
            return self.graphs[key][1]

        return call


class Reader(nn.Module):
    """A pass copies each weight out, so every byte that a kernel was given shows."""

    def __init__(self, card, count=12, size=None, table=False):
        super().__init__()
        size = size or card.unit
        self.card = card
        self.weights = nn.ParameterList(torch.randn(size // 4) for _ in range(count))
        self.table = nn.Embedding(4096, max(1024, card.unit // 4096)) if table else None
        self.requires_grad_(False)
        self.seen = [torch.empty_like(each, device=card.device) for each in self.parameters()]

    def _copy(self, weight, seen):
        if not isinstance(self.card, SimCard):
            seen.copy_(weight)
            return
        addresses = ctypes.c_void_p(seen.data_ptr()), weight.data_ptr()
        assert self.card.controls.aimdo_sim_download(*addresses, seen.nbytes, None) == 0

    def forward(self, order=None):
        for index in order or range(len(self.weights)):
            launch(self._copy, self.weights[index], self.seen[index])
        if self.table:
            launch_generated(self._copy, self.table.weight, self.seen[-1])

    def shows_its_weights(self, run):
        for seen in self.seen:
            seen.zero_()
        run()
        pairs = zip(self.seen, self.state_dict().values(), strict=True)
        return all(torch.equal(seen.cpu(), weight.cpu()) for seen, weight in pairs)
