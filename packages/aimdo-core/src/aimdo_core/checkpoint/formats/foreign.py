"""Tells what a file is, when it is not one that we read."""

import re
from pathlib import Path

USE_THE_LIBRARY = "load the model with its own library, through aimdo.load, without a checkpoint"
_AGAIN = "download the file itself, as with huggingface_hub"
_PICKLE = "a PyTorch file, from torch.save"
_ONNX = ("an ONNX model", "use the model's PyTorch weights instead")
_SNIFFED_BYTES = 256

# How it starts, what it is, and what to do.
_STARTS = (
    (rb"PK\x03\x04.*(data\.pkl|byteorder|\.format_version)", _PICKLE, USE_THE_LIBRARY),
    (rb"\x80[\x02-\x05]", f"a pickle, such as {_PICKLE}", USE_THE_LIBRARY),
    (rb"PK\x03\x04", "a zip archive", f"unpack it, or {USE_THE_LIBRARY}"),
    (rb"\x1f\x8b\x08|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|\xfd7zXZ", "an archive", "unpack it"),
    (rb"GGUF", "a GGUF file", USE_THE_LIBRARY),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", USE_THE_LIBRARY),
    (rb"\x93NUMPY", "a NumPy array", USE_THE_LIBRARY),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", *_ONNX),
    (
        rb"\x00\x05\x16\x07",
        "macOS's notes on another file",
        "pass the one without '._' in its name",
    ),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs\.github\.com/spec",
        "a Git LFS pointer, which stands for a file that has not been downloaded",
        "run `git lfs pull` in its repository",
    ),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", "an HTML or XML page", _AGAIN),
)
_SUFFIXES = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), (_PICKLE, USE_THE_LIBRARY)),
    ".gguf": ("a GGUF file", USE_THE_LIBRARY),
    ".onnx": _ONNX,
    ".h5": ("a Keras file", USE_THE_LIBRARY),
    ".msgpack": ("a Flax file", USE_THE_LIBRARY),
}


def holds_weights(name: str) -> bool:
    return Path(name).suffix.lower() in _SUFFIXES


def is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.fullmatch(rb"(\xef\xbb\xbf)?[\t\n\r -~]+", file.read(16)))


def _wording(path: Path, kind: str, remedy: str) -> str:
    return f"{path} is {kind}, and checkpoint= reads only safetensors: {remedy}"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFFED_BYTES)


def identify(path: Path) -> tuple[str, str] | None:
    """What it is by its first bytes, and what to do."""
    start = _start_of(path)
    found = ((kind, remedy) for pattern, kind, remedy in _STARTS if re.match(pattern, start, re.S))
    return next(found, None)


def describe(path: Path) -> str | None:
    """A whole message, or None if the file may be a damaged one of ours."""
    if _start_of(path)[4:9] == b"\0\0\0\0{":  # the end of a header's length, and its first byte
        return None
    if found := identify(path):
        return _wording(path, *found)
    by_name = _SUFFIXES.get(path.suffix.lower())
    return _wording(path, f"named as {by_name[0]}", by_name[1]) if by_name else None
