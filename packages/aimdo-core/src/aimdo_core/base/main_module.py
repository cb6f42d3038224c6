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


def prepare(program: list[str], *, is_module: bool) -> None:
    """Sets what even finding a module may show to its package."""
    name = program[0]
    sys.argv[:] = ["-m" if is_module else name, *program[1:]]
    has_first_path = not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated)
    del sys.path[:has_first_path]
    if not is_module and _holds_modules(name):
        sys.path.insert(0, _in_full(name))
    elif has_first_path:
        folder = "" if name == _STANDARD_INPUT else str(Path(name).resolve().parent)
        sys.path.insert(0, str(Path.cwd()) if is_module else folder)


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


def run(name: str, *, is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    try:
        if is_module or _holds_modules(name):
            # What the interpreter calls.
            runpy._run_module_as_main(name if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _run_script(name, main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise
