"""A weight's bytes in a CPU tensor."""

import torch

from aimdo_core.device.registry import check_not_forked
from aimdo_core.torch_compat.internals import inference_mode, version_of
from aimdo_core.torch_compat.plain_tensors import other_holders

from .source import Location, Source

# What torch's CPU allocator aligns to.
ALIGNMENT = 64


class Ram(Source):
    def __init__(
        self, host: torch.Tensor, *, private: bool = True, misalignment: int | None = None
    ) -> None:
        """`host` is flat uint8, and covers its whole storage. Unless it is `private`, it is also
        a tensor of the program's, which must not see our writes."""
        self._host, self.size, self.private = host, host.numel(), private
        self.misalignment = host.data_ptr() % ALIGNMENT if misalignment is None else misalignment
        self._page_locked = not private and host.is_pinned()

    @property
    def host(self) -> torch.Tensor:
        self.bring_up_to_date()
        return self._host

    @property
    def is_held_by_others(self) -> bool:
        """As by a state dict. Then no other source would free it."""
        return not self.private or other_holders(self._host.untyped_storage()) > 1

    def locate(self) -> Location:
        return Location(
            self._host.data_ptr(), page_locked=self._page_locked or self.in_driver_memory
        )

    def held_in(self, host: torch.Tensor) -> Source:
        return Ram(host, misalignment=self.misalignment)

    def read(self) -> torch.Tensor:
        if self.in_driver_memory:
            check_not_forked()
        return self.host

    def version(self) -> int:
        return version_of(self._host)


def copy_into_ram(source: Source) -> Ram:
    """A private copy, that kernels will see aligned as they saw the original."""
    with inference_mode(False):
        values = source.read()
        host = values.clone() if isinstance(source, Ram) else values
    return Ram(host, misalignment=source.misalignment)
