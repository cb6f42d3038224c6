"""For a Python that ignores PYTHONPATH or imports no sitecustomize: runs the program from here."""

import sys
from pathlib import Path

import aimdo_core
from aimdo_core.base import main_module

from .commands import PythonArguments
from .joining import join
from .shared import SITE


def arguments_for(python: PythonArguments) -> list[str]:
    """Under -S or -I, it may not find aimdo by itself."""
    roots = [str(Path(__file__).parents[2]), str(Path(aimdo_core.__file__).parents[1])]
    start = f"import sys; sys.path += {roots!a}; import {__name__} as it; del sys.path[-2:]"
    return [*python.flags, "-c", f"{start}; it.main()", *python.program]


def main() -> None:
    sys.path[:] = [each for each in sys.path if Path(each) != SITE]
    join()
    main_module.run(sys.argv[1:])
