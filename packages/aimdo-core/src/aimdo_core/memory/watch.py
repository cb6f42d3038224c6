"""Finds what others have written, without a trace, to memory that stands for a weight."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from aimdo_core.device.device import Device
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import same_bytes


class Change(NamedTuple):
    """On the host, and of the weight's size."""

    mask: torch.Tensor
    values: torch.Tensor

    def apply(self, host: torch.Tensor) -> None:
        torch.where(self.mask, self.values, host, out=host)


class Watch:
    """Compares the memory with a copy of it, until `is_held` gives None."""

    def __init__(self, device: Device, memory: torch.Tensor, is_held: Callable[[], object]) -> None:
        self._device, self._is_held, self._lock = device, is_held, threading.RLock()
        self._pair: tuple[torch.Tensor, torch.Tensor] | None = (memory, memory)
        self.changes: list[Change] = []  # that have yet to reach the weight
        self.start_again()

    @property
    def is_on(self) -> bool:
        return self._pair is not None

    @in_plain_mode
    def start_again(self) -> None:
        with self._lock:
            if self._pair:
                self._pair = self._pair[0], self._pair[0].clone()

    @in_plain_mode
    def look(self) -> None:
        with self._lock:
            if not self._pair or self._device.is_capturing():
                return
            (now, before), is_held = self._pair, self._is_held()
            self._device.wait()  # the writer may be on any stream
            if not same_bytes(now, before):
                self.changes.append(Change((now != before).cpu(), now.to("cpu", copy=True)))
                before.copy_(now)
            if is_held is None:
                self._pair = None

    def end(self) -> None:
        """Before the memory goes."""
        with self._lock:
            try:
                self.look()
            except Exception:  # after Ctrl-C, it is asked again
                self._pair = None
                raise
            self._pair = None
