"""For the tests of `aimdo run`."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

AIMDO_RUN = [sys.executable, "-m", "aimdo", "run"]
NOTHING = (
    f"aimdo: nothing was offloaded: no process of the Python in {sys.prefix} put a model on the "
    "GPU, or it was started without the PYTHONPATH that aimdo run sets\n"
)
# A program that needs no torch to show that it takes part, and its output under --ram-limit=1KiB.
SHOW_LIMITS = "from aimdo_core.device import registry; print(registry._chosen)"
LIMITS = "{'ram_limit': 1024}\n"


def environment(**variables):
    """In which the tests' helpers can be imported, and this Python's commands come first."""
    ours = {"PYTHONPATH": Path(__file__).parents[1], "PATH": Path(sys.executable).parent}
    for name, folder in ours.items():
        paths = (variables.get(name), str(folder), os.getenv(name))
        variables[name] = os.pathsep.join(filter(None, paths))
    return os.environ | variables


def start(*command, input="", **variables):
    options = {"capture_output": True, "text": True, "timeout": 280}
    return subprocess.run(command, input=input, env=environment(**variables), **options)


@contextmanager
def redirected():
    """This process acts as under `aimdo run`. Yields the list of what that would announce."""
    from aimdo_core.base import patching
    from aimdo_core.loading import announcing, redirecting

    patches, said = redirecting.patches(), []
    announcing.listeners.append(said.append)
    patching.install(patches)
    try:
        yield said
    finally:
        patching.remove(patches)
        announcing.listeners.clear()
        redirecting._context_on.cache_clear()
