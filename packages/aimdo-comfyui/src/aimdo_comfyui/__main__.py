"""`python -m aimdo_comfyui main.py ARGS` is `python main.py ARGS`, on aimdo."""

import runpy
import sys
from pathlib import Path

from . import install

USAGE = "usage: python -m aimdo_comfyui path/to/ComfyUI/main.py [ComfyUI's arguments]"


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(USAGE)
    script = Path(sys.argv[1])
    if not script.is_file():
        sys.exit(f"{script} is not a file: give the path of ComfyUI's main.py\n{USAGE}")
    install()
    del sys.argv[0]
    # -m put the working folder first, where a script would have its own.
    if sys.path and Path(sys.path[0]) == Path.cwd() and not sys.flags.isolated:
        del sys.path[0]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script.absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
