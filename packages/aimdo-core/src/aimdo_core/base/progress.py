"""Shows how far a long load has got, on a terminal and nowhere else."""

import contextlib
import sys
import threading
import time

from .sizes import format_size

QUIET_SECONDS = 1.5
REDRAW_SECONDS = 0.1
BAR_WIDTH = 20


class Progress:
    def __init__(self, action: str, total_bytes: int) -> None:
        self._action, self._total_bytes = action, max(total_bytes, 1)
        self._done_bytes = 0
        self._due_at = time.monotonic() + QUIET_SECONDS
        self._shown = False
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def advance(self, size: int) -> None:
        self.reach(self._done_bytes + size)

    def reach(self, done_bytes: int) -> None:
        with self._lock:
            self._done_bytes = min(done_bytes, self._total_bytes)
            if time.monotonic() >= self._due_at:
                self._due_at = time.monotonic() + REDRAW_SECONDS
                self._draw("")

    def close(self) -> None:
        with self._lock:
            if self._shown:
                self._draw("\n")
            self._due_at, self._shown = float("inf"), False

    def _draw(self, end: str) -> None:
        share = self._done_bytes / self._total_bytes
        bar = ("#" * int(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
        line = f"\raimdo: {self._action} [{bar}] {share:4.0%} of {format_size(self._total_bytes)}"
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
            if sys.stderr.isatty():
                print(line, end=end, file=sys.stderr, flush=True)
                self._shown = True
