"""Makes a program this process's `__main__`, as the interpreter itself does.

runpy's public functions put the former one back. A program's objects are then finalised in another
order, which loses what its open files hold, and its classes cannot be pickled at exit.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

_STANDARD_INPUT = "-"


def _in_full(name: str) -> str:
    """With any dots left in."""
    return str(Path.cwd()) if name == "." else os.path.join(Path.cwd(), name)  # noqa: PTH118


def _holds_modules(name: str) -> bool:
    """A folder or a zip file."""
    is_regular = Path(name).is_dir() or Path(name).is_file()  # looking into a pipe would empty it
    return is_regular and pkgutil.get_importer(_in_full(name)) is not None


def is_script(name: str) -> bool:
    path = Path(name)
    return name == _STANDARD_INPUT or (path / "__main__.py" if path.is_dir() else path).exists()


def _set_first_path(name: str) -> None:
    has_first_path = not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated)
    del sys.path[:has_first_path]
    special = {_STANDARD_INPUT: "", "-c": "", "-m": str(Path.cwd())}
    if name not in special and _holds_modules(name):
        sys.path.insert(0, _in_full(name))
    elif has_first_path:
        sys.path.insert(0, special.get(name, str(Path(name).resolve().parent)))


def _hide_our_frames() -> None:
    """From the traceback that the interpreter is about to print."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = hook
        while trace and trace.tb_frame.f_code is not run.__code__:
            trace = trace.tb_next
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = show


def _run_script(name: str, main: ModuleType) -> None:
    path = "<stdin>" if name == _STANDARD_INPUT else _in_full(name)
    vars(main).update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        main.__loader__ = loader = SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    elif name == _STANDARD_INPUT:
        code = compile(sys.stdin.buffer.read(), path, "exec")
    else:
        main.__loader__ = SourceFileLoader("__main__", path)
        code = compile(Path(path).read_bytes(), path, "exec")
    assert code
    exec(code, vars(main))


def run(program: list[str]) -> None:
    """`program` is what would follow `python` and its flags."""
    name = program[0]
    sys.argv[:] = [name, *program[2 if name in ("-m", "-c") else 1 :]]
    _set_first_path(name)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    try:
        if name == "-c":
            exec(compile(program[1], "<string>", "exec"), vars(main))
        elif (is_module := name == "-m") or _holds_modules(name):
            # What the interpreter calls.
            runpy._run_module_as_main(program[1] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _run_script(name, main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise
