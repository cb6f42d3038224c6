"""`aimdo.report`: one HTML page, with no script and nothing to fetch."""

import contextlib
import os
from pathlib import Path

from aimdo_core.base.errors import ArgumentTypeError, ReportError

from . import page, snapshot


def check_replaceable(path: Path) -> None:
    """A slip of the hand must not cost a checkpoint, nor turn a device into a file."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64).lstrip().lower()
            if not start or start.startswith((b"<!doctype", b"<html")):
                return
    raise ReportError(f"{path} exists, and is not a web page: choose another name for the report")


def render() -> str:
    return page.render(snapshot.take())


def write(destination: object) -> None:
    if not isinstance(destination, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(
            f"path cannot be a {type(destination).__name__}: pass a file's path"
        )
    text = render()
    name = os.fsdecode(destination)
    try:
        path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111  # it cannot raise
        check_replaceable(path)
        draft = path.with_name(f".aimdo-{os.urandom(6).hex()}")
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    except ReportError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ReportError(
            f"cannot write the report to {name!r}: {reason}. Name a file in a folder that exists, "
            "and that you may write to."
        ) from None
