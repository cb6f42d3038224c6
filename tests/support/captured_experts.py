"""Graphs that read routed experts, on the simulator too."""

from functools import partial

import torch

import aimdo
from aimdo_core.experts import choosing, reference

from .cards import SimCard
from .graphs import SimGraph, capturing


class Queued(reference.Kernels):
    """As on a GPU: in a capture they do nothing, until each replay."""

    can_be_captured = True

    def plan(self, *arguments):
        self.queue(partial(reference.Kernels(self.device).plan, *arguments))

    def gather(self, *arguments):
        self.queue(partial(reference.Kernels(self.device).gather, *arguments))

    def guess(self, *arguments):
        self.queue(partial(reference.Kernels(self.device).guess, *arguments))

    def queue(self, work):
        if SimGraph.host_work is None:
            work()
        else:
            SimGraph.host_work.append(work)


def allow_captures(card, monkeypatch):
    if isinstance(card, SimCard):
        monkeypatch.setattr(choosing, "kernels_for", Queued)


class Captured:
    """Copies two experts out of every stack."""

    has_run = False

    def __init__(self, card, plain, model):
        self.plain, self.ids = plain, torch.tensor([4, 9], device=card.device)
        with capturing(card) as self.graph:
            self.seen = self.read(model)

    def read(self, model):
        return [each[self.ids] for each in model.parameters() if each.dim() == 3]

    def replay(self):
        """Returns the bytes that it uploaded."""
        # Under cudaMallocAsync they have no memory until the first replay.
        for each in self.seen if self.has_run else ():
            each.zero_()
        self.has_run = True
        before = aimdo.stats().uploaded_bytes
        self.graph.replay()
        assert all(map(torch.equal, self.seen, self.read(self.plain)))
        return aimdo.stats().uploaded_bytes - before
