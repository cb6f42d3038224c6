"""This process's own writers: Python's `open`, `torch.save` and safetensors.

They may be about to save the very weights that the file holds. So it is copied aside first, with no
deadline and whether or not the system gives notice. If it cannot be, they are refused.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.patching import Patch, install
from aimdo_core.memory.file import files_at
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import OPEN_ARCHIVE


def _before_writing(path: Any, *, empties: bool) -> bool:
    """Returns whether weights are read from that file."""
    files = files_at(path)
    for file in files:
        if not file.copy_aside() and empties and file.is_unchanged():
            raise CheckpointError(
                f"a model runs from {file.path}, and neither a disk nor RAM has room to keep its "
                "weights while that is overwritten: save under another name, or make room"
            )
    return bool(files)


@never_compiled
def _audit(event: str, arguments: tuple[Any, ...], exiting: Any = sys.is_finalizing) -> None:
    """At the very end, this module's names may be gone."""
    if event == "open" and not exiting():
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _before_writing(arguments[0], empties=bool(arguments[2] & os.O_TRUNC))
    elif event == "os.truncate" and not exiting():
        _before_writing(arguments[0], empties=False)


def _open_archive(stock: Callable[..., Any], name_or_buffer: Any) -> Any:
    """torch opens it in C++, and gives up at a signal while another process holds it back."""
    is_name = isinstance(name_or_buffer, (str, os.PathLike))
    if is_name and _before_writing(name_or_buffer, empties=True):
        with suppress(OSError):  # torch says what is wrong
            os.close(os.open(name_or_buffer, os.O_WRONLY))
    return stock(name_or_buffer)


def _serialize_file(
    stock: Callable[..., Any], tensors: Any, filename: Any, *args: Any, **kwargs: Any
) -> Any:
    """It opens the file in Rust. From 0.8 on it replaces the file, which needs no copy."""
    if not hasattr(sys.modules["safetensors"], "TensorSpec"):
        _before_writing(filename, empties=True)
    return stock(tensors, filename, *args, **kwargs)


PATCHES = (
    Patch(f"torch.serialization:{OPEN_ARCHIVE}", _open_archive),
    Patch("safetensors.torch:serialize_file", _serialize_file),
)


@functools.cache
def watch() -> None:
    """Only once a file is in use: an audit hook slows the process a little, and stays for good."""
    if sys.platform == "linux":  # Windows refuses the writer itself
        install(PATCHES)
        sys.addaudithook(_audit)
