"""`python -m aimdo_comfyui main.py ARGS` is `python main.py ARGS`, on aimdo."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from aimdo_core.base import main_module

from . import install

FOLDER = "aimdo"
HEADING = "# Runs ComfyUI on aimdo. To go back, delete this folder.\n"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"{message}\n{self.format_usage()}".rstrip())


def _parser() -> _Parser:
    parser = _Parser(prog="python -m aimdo_comfyui", allow_abbrev=False)
    speed = parser.add_mutually_exclusive_group()
    about = "pack a model that does not fit at once, and not only when that pays"
    speed.add_argument("--compress", action="store_const", const=True, help=about)
    speed.add_argument(
        "--no-engine",
        action="store_true",
        help="let ComfyUI decide what streams, as on comfy-aimdo",
    )
    parser.add_argument(
        "--no-compress", action="store_false", dest="compress", default=None, help="never pack"
    )
    parser.add_argument("--kernels", action="store_true", help="also use aimdo[kernels]")
    parser.add_argument(
        "--add-to",
        type=Path,
        metavar="CUSTOM_NODES",
        help="start nothing, but add a folder there by which ComfyUI always runs on aimdo",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="main.py ...",
        help="the path of ComfyUI's main.py, and ComfyUI's arguments",
    )
    return parser


def _add_folder(custom_nodes: Path, switches: dict[str, bool | None]) -> None:
    folder = custom_nodes / FOLDER
    script = folder / "prestartup_script.py"
    if custom_nodes.resolve().name != "custom_nodes" or not custom_nodes.is_dir():
        sys.exit(f"{custom_nodes} is not ComfyUI's custom_nodes folder: give the path of that")
    try:
        is_ours = script.is_file() and b"aimdo_comfyui.install(" in script.read_bytes()
        if folder.exists() and any(folder.iterdir()) and not is_ours:
            sys.exit(f"{folder} holds something else: rename it, and try again")
        folder.mkdir(exist_ok=True)
        arguments = "".join(f"{name}={value}, " for name, value in switches.items())
        call = f"aimdo_comfyui.install({arguments}replace=True)"
        script.write_text(f"{HEADING}import aimdo_comfyui\n\n{call}\n", encoding="utf-8")
        (folder / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}\n", encoding="utf-8")
    except OSError as error:
        sys.exit(f"cannot write to {folder}: {error.strerror}. Check its permissions.")
    print(f"Added {folder}. Start ComfyUI as usual.")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if bool(options.add_to) == bool(options.command):
        parser.error("give the path of ComfyUI's main.py, or else --add-to")
    switches = {
        "compress": options.compress,
        "engine": not options.no_engine,
        "kernels": options.kernels,
    }
    if options.add_to:
        _add_folder(options.add_to, switches)
        return
    script = Path(options.command[0])
    if not script.is_file():
        parser.error(f"{script} is not a file: give the path of ComfyUI's main.py")
    install(**switches)
    main_module.run(options.command)


if __name__ == "__main__":
    main()
