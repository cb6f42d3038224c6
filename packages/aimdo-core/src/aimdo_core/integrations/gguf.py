"""GGUF files, which every loader maps with numpy, and then copies tensor by tensor."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.patching import Patch
from aimdo_core.base.sizes import KIB
from aimdo_core.checkpoint.formats import foreign
from aimdo_core.memory.file import File, Run
from aimdo_core.sources.origins import Origins
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

LEAST_BYTES = 64 * KIB
Files = weakref.WeakKeyDictionary[object, File | None]  # by their mappings


def run_of(origins: Origins, files: Files, array: Any) -> Run | None:
    """Of a part of a numpy.memmap, unless that can differ from its file."""
    whole = array
    while isinstance(whole.base, type(array)):
        whole = whole.base
    is_as_on_file = array.mode == "r" and array.filename and array.flags.c_contiguous
    if not is_as_on_file:
        return None
    if whole.base not in files:  # its name may be another file's by now
        files[whole.base] = origins.file_behind(host_bytes_at(array.ctypes.data, 1, array))
    file, offset = files[whole.base], whole.offset + array.ctypes.data - whole.ctypes.data
    return Run(file, offset, array.nbytes) if file else None


def _free_copy(origins: Origins, files: Files, array: Any) -> Any:
    run = run_of(origins, files, array) if array.nbytes >= LEAST_BYTES else None
    values = origins.free_copy(run) if run else None
    return None if values is None else values.numpy().view(array.dtype).reshape(array.shape)


def loader_patches(origins: Origins, is_loading: Callable[[], bool]) -> list[Patch]:
    """Under these, a copy of a mapped array takes no RAM until it is written to."""
    files = Files()

    def copy(stock: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
        free = _free_copy(origins, files, array) if is_loading() and not (args or kwargs) else None
        return stock(array, *args, **kwargs) if free is None else free

    def function(stock: Any, array: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_copy = func is sys.modules["numpy"].copy and len(args) == 1 and not kwargs
        free = _free_copy(origins, files, array) if is_copy and is_loading() else None
        return stock(array, func, types, args, kwargs) if free is None else free

    return [Patch("numpy:memmap.copy", copy), Patch("numpy:memmap.__array_function__", function)]


def _files_among(arguments: Iterable[object]) -> list[Path]:
    """Also those that are named within a folder, as transformers takes them."""
    paths = [Path(each) for each in arguments if isinstance(each, (str, os.PathLike))]
    named = [path for path in paths if path.suffix.lower() == ".gguf"]
    candidates = (folder / path for path in named for folder in (Path(), *paths))
    return list(filter(os.path.isfile, candidates))


def explain_failure(arguments: Iterable[object], failure: Exception) -> None:
    """Raises if a GGUF file among a loader's arguments is to blame. Loaders do not say so."""
    for path in _files_among(arguments) if find_spec("gguf") else ():
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        if not is_gguf:
            kind = foreign.identify(path) or ("not a GGUF file", "download it again")
            raise CheckpointError(f"{path} is {kind[0]}: {kind[1]}") from failure
        try:
            import_module("gguf").GGUFReader(path)
        except (ValueError, IndexError) as error:
            raise CheckpointError(
                f"{path} is not a whole GGUF file ({error}). It may have been cut off, at "
                f"{path.stat().st_size} bytes: download it again, or update the gguf package."
            ) from failure
