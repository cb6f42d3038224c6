"""Works out what a command starts: this environment's Python, another's, or something else."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from aimdo_core.base import main_module
from aimdo_core.base.errors import UsageError

_SCRIPT_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[tdw]?(\.exe)?", re.IGNORECASE)
# The .exe launchers that pip writes have about 100 KiB of code before their "#!" line.
_HEAD_BYTES = 1 << 18
_LAUNCHERS_LINE = re.compile(rb"#!([^\0\r\n]+)[\r\n]+PK\x03\x04")


class PythonArguments(NamedTuple):
    flags: list[str]  # the interpreter's own
    program: list[str]  # from the script, "-", "-m" or "-c" on

    def has_flag(self, letters: str) -> bool:
        return any(re.match(rf"-[^-WX]*[{letters}]", flag) for flag in self.flags)


def split(arguments: list[str]) -> PythonArguments:
    flags, rest = list[str](), list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        flag = rest.pop(0)
        if flag == "--":
            break
        if found := re.fullmatch(r"(?s)-([^-WXcm]*)([cm])(.*)", flag):
            letters, kind, value = found.groups()
            flags += [f"-{letters}"] if letters else []
            rest[:0] = [f"-{kind}", value] if value else [f"-{kind}"]
            break
        takes_value = re.fullmatch(r"-[^-WX]*[WX]|--check-hash-based-pycs", flag) and rest
        flags += [flag, rest.pop(0)] if takes_value else [flag]
    return PythonArguments(flags, rest)


def own_flags() -> PythonArguments:
    return PythonArguments(split(sys.orig_argv[1:]).flags, [])


def is_python(path: str) -> bool:
    """And not a script that stands in for one, as pyenv's do."""
    return bool(_PYTHON.fullmatch(Path(path).name)) and not _head(path).startswith(b"#!")


def _environment_of(python: str) -> Path:
    """A virtual environment's Python is only a link to another's."""
    folder = Path(python).absolute().parent.resolve()
    virtual = (each for each in (folder, folder.parent) if (each / "pyvenv.cfg").is_file())
    return next(virtual, Path(python).resolve())


def is_our_python(path: str) -> bool:
    return is_python(path) and _environment_of(path) == _environment_of(sys.executable)


def _head(path: str) -> bytes:
    try:
        if not Path(path).is_file():  # reading a pipe would empty it
            return b""
        with Path(path).open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _interpreter_line(head: bytes) -> list[str]:
    pattern = _LAUNCHERS_LINE.search if head.startswith(b"MZ") else re.compile(rb"#!(.*)").match
    line = found[1].decode(errors="replace") if (found := pattern(head)) else ""
    return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]


def _is_python_script(name: str) -> bool:
    """One that names no environment of its own."""
    if not main_module.is_script(name):
        return False
    suffix, head = Path(name).suffix.lower(), _head(name)
    if suffix in _SCRIPT_SUFFIXES:
        return True
    if not (line := _interpreter_line(head)):
        return suffix not in (".sh", ".bat", ".cmd") and not head.startswith((b"\x7fELF", b"MZ"))
    if not any(_PYTHON.fullmatch(Path(word).name) for word in line):
        return False
    return Path(line[0]).name == "env" or not (Path(line[0]).exists() and os.access(name, os.X_OK))


def _find(name: str) -> str:
    here = str(Path(name).absolute())
    scripts = os.pathsep.join([sysconfig.get_path("scripts"), str(Path(sys.executable).parent)])
    if path := shutil.which(name) or shutil.which(name, path=scripts) or shutil.which(here):
        return path
    if Path(name).is_file():
        raise UsageError(f"{name!r} is not executable: make it so, or name its shell before it")
    raise UsageError(
        f"there is no script at {name!r}, and no such command on the PATH: check the name"
    )


def resolve(program: list[str]) -> list[str]:
    """The command that runs it, which begins with a Python wherever one is evident."""
    name, *arguments = program
    if name.startswith("-") or _is_python_script(name):
        return [sys.executable, *own_flags().flags, *program]
    path = _find(name)
    head = _head(path)
    line = _interpreter_line(head)
    if len(line) == 2 and Path(line[0]).name == "env":
        line = [shutil.which(line[1]) or line[0]]
    if line and is_python(line[0]) and Path(line[0]).is_file():
        return [*line, path, *arguments]
    if not line and path.endswith(".sh"):  # as a shell would
        return ["sh", path, *arguments]
    return [path, *arguments]
