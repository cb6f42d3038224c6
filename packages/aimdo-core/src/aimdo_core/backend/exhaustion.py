"""Tells a lack of device memory from a lack of RAM, which the core reports alike."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from aimdo_core.base.errors import ExhaustedError


def device_exhausted(message: str) -> ExhaustedError:
    if not sys.modules.get("torch"):  # then nobody is waiting for its error
        return ExhaustedError(message)
    from aimdo_core.torch_compat.out_of_memory import OPENING, DeviceExhaustedError

    return DeviceExhaustedError(f"{OPENING} aimdo: {message}")


@contextmanager
def taking_device_memory() -> Iterator[None]:
    """For a native call that runs out, if it does, on the device."""
    try:
        yield
    except ExhaustedError as error:
        raise device_exhausted(str(error)) from None
