"""What the processes of one run share."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SITE = Path(__file__).with_name("site")
_VARIABLE, _PYTHON_VARIABLE = "AIMDO_RUN", "AIMDO_RUN_PYTHON"


def _this_python() -> str:
    """As sitecustomize.py has it."""
    return f"{hex(sys.hexversion)} {os.path.normcase(os.path.realpath(sys.prefix))}"


def say(message: str) -> None:
    """In one write, since workers speak at the same moment."""
    with suppress(OSError, ValueError, AttributeError, RuntimeError):  # closed, absent or in use
        sys.stderr.write(f"aimdo: {message}\n")
        sys.stderr.flush()


class Run(NamedTuple):
    owner_pid: int  # of the process that lasts as long as the run, and has the last word
    claims: str  # a folder, which exists once something has been offloaded
    limits: dict[str, str]
    compress: bool | None
    report: str | None

    def export(self) -> None:
        os.environ.update({_VARIABLE: json.dumps(self), _PYTHON_VARIABLE: _this_python()})

    def claim(self, name: str) -> bool:
        """Whether no other process has asked for that name before."""
        try:
            Path(self.claims).mkdir(mode=0o700, exist_ok=True)
            Path(self.claims, name).touch(exist_ok=False)
        except OSError:
            return False
        return True

    def drop_claims(self) -> bool:
        """Whether there were any."""
        had_any = Path(self.claims).exists()
        with suppress(OSError):
            for claim in Path(self.claims).iterdir():
                claim.unlink()
            Path(self.claims).rmdir()
        return had_any


def current_run() -> Run:
    return Run(*json.loads(os.environ[_VARIABLE]))


def is_under_run() -> bool:
    """One of this Python environment's."""
    return os.getenv(_PYTHON_VARIABLE) == _this_python()
