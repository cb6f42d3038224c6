"""Keeps the bus busy in a first pass, for a model that is known to use all its weights.

Their order is not known yet, and the host spends long spells loading the GPU's libraries.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .placement import Placement

# The rest is left for those libraries and for activations, until the pass asks for it.
SHARE = 7 / 8
PAUSE_SECONDS = 0.001


@contextmanager
def preloading(placement: Placement) -> Iterator[None]:
    end = int(SHARE * min(placement.vbar.watermark(), placement.size))
    ended = threading.Event()

    def preload() -> None:
        while placement.preload(end) and not ended.wait(PAUSE_SECONDS):
            pass

    thread = threading.Thread(target=preload, name="aimdo-preloading", daemon=True)
    try:
        thread.start()
        yield
    finally:
        ended.set()
    thread.join()
