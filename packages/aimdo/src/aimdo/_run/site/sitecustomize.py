"""Every Python under `aimdo run` imports this, so it must suit any version, with no aimdo."""

import os
import sys

# The program sees its own path, and its own sitecustomize.
_folder = os.path.normcase(os.path.dirname(__file__))  # noqa: PTH120
sys.path[:] = [each for each in sys.path if os.path.normcase(each) != _folder]
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if not str(error).rstrip("'").endswith("sitecustomize"):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)  # or the import of this file fails
    _python = hex(sys.hexversion) + " " + os.path.normcase(os.path.realpath(sys.prefix))
    if os.getenv("AIMDO_RUN_PYTHON") == _python:
        from aimdo._run.joining import join

        join()
