"""One process's part in a run. It imports nothing heavy until the program imports torch."""

import atexit
import functools
import os
import sys
from pathlib import Path

from aimdo_core.base.imports import when_imported

from .. import AimdoError, configure, report
from .endings import Termination, before_hard_exit
from .shared import Run, current_run, say

_concluded: set[str] = set()  # by their claims


def _rank() -> str | None:
    """As torchrun and other launchers give it."""
    rank = os.getenv("RANK", "")
    return rank if rank.isdigit() and os.getenv("WORLD_SIZE") != "1" else None


def _write_report(path: Path) -> None:
    try:
        report(path)
    except AimdoError as error:
        say(str(error))


def conclude(run: Run, has_offloaded: bool = False) -> None:
    """Only the run's owner does, once."""
    if run.owner_pid != os.getpid() or run.claims in _concluded:
        return
    _concluded.add(run.claims)
    if run.drop_claims() or has_offloaded:
        return
    say(
        f"nothing was offloaded: no process of the Python in {sys.prefix} put a model on the GPU, "
        "or it was started without the PYTHONPATH that aimdo run sets"
    )
    if run.report:
        _write_report(Path(run.report))


class _Member:
    def __init__(self, run: Run) -> None:
        self._run, self._said = run, set[str]()
        self._offloading_pid: int | None = None  # which a forked child does not match
        self._report: Path | None = None
        self._termination = Termination(self._end) if run.report else None
        if run.owner_pid == os.getpid():
            atexit.register(conclude, run)
            before_hard_exit(self._end)

    def redirect(self, _: str) -> None:
        from aimdo_core.diagnostics.report import snapshot
        from aimdo_core.loading import announcing, redirecting

        if self._run.report:
            snapshot.remember_models()
        announcing.listeners.append(self._note)
        redirecting.redirect(self._run.compress)

    def _note(self, what: str) -> None:
        if self._offloading_pid != os.getpid():
            self._offloading_pid = os.getpid()
            self._begin()
        if what not in self._said:
            self._said.add(what)
            say(f"offloaded {what}" + (f" on rank {rank}" if (rank := _rank()) else ""))

    def _begin(self) -> None:
        atexit.register(self._end)  # now, so that it runs before the device is shut down
        label = f".rank{rank}" if (rank := _rank()) else ""
        # An owner that a signal ends would leave its claim behind.
        is_needed = self._run.report or self._run.owner_pid != os.getpid()
        if is_needed and not self._run.claim(f"report{label}"):
            label += f".{os.getpid()}"
        if self._run.report and self._termination:
            path = Path(self._run.report)
            self._report = path.with_name(f"{path.stem}{label}{path.suffix}")
            self._termination.watch()
            before_hard_exit(self._end)

    def _end(self) -> None:
        has_offloaded = self._offloading_pid == os.getpid()
        if has_offloaded and self._report:
            _write_report(self._report)
        conclude(self._run, has_offloaded)


@functools.cache
def join() -> None:
    run = current_run()
    if run.limits:
        configure(**run.limits)  # type: ignore[arg-type]
    # Not before the program imports it, since it may first choose a GPU by a variable.
    when_imported("torch", _Member(run).redirect)
