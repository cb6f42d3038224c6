"""Makes imports under Wine cheaper. There, `stat` of one file costs as much as a folder's listing,
which gives the same facts for all its files; and Python asks three times for each module."""

import functools
import os
from importlib import _bootstrap_external


@functools.cache
def _listing(folder):
    try:
        return {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return {}


def use_below(*folders):
    """For the import system alone. No module in those folders may change while this one runs."""
    roots, stat = tuple(f"{folder}{os.sep}" for folder in folders), _bootstrap_external._path_stat

    def listed_stat(path):
        folder, _, name = path.rpartition(os.sep)
        entry = path.startswith(roots) and _listing(folder).get(name)
        return entry.stat() if entry else stat(path)

    _bootstrap_external._path_stat = listed_stat
