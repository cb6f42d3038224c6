"""Processes that each take many jobs, and are replaced if they crash, hang or swell."""

import multiprocessing
import time
from multiprocessing.connection import wait

import psutil

MOST_RAM_BYTES = 8 << 30


def _serve(work, pipe):
    while True:
        result = work(pipe.recv(), lambda outcome: pipe.send((False, outcome)))
        pipe.send((True, result))


class Worker:
    def __init__(self, context, work):
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def begin(self, job, outcome):
        self.job, self.started, self.outcome_of_death = job, time.monotonic(), outcome
        self.pipe.send(job)

    def result(self, seconds):
        """None while it works. If it cannot go on, it is stopped."""
        try:
            while self.pipe.poll():
                is_done, message = self.pipe.recv()
                if is_done:
                    return message
                self.started, self.outcome_of_death = time.monotonic(), message
        except (EOFError, ConnectionError):
            self.process.join(seconds)
            return self.stop(f"its process ended with status {self.process.exitcode}")
        if time.monotonic() - self.started > seconds:
            return self.stop(f"it took over {seconds} s")
        if psutil.Process(self.process.pid).memory_info().rss > MOST_RAM_BYTES:
            return self.stop(f"it took over {MOST_RAM_BYTES >> 30} GiB of RAM")
        return None

    def stop(self, reason=""):
        self.process.kill()
        self.process.join()
        self.pipe.close()
        return self.outcome_of_death, reason


def results(work, jobs, *, count, seconds, failure, method="fork"):
    """Yields each job with the outcome and the note that `work(job, if_it_dies)` returns.

    A worker whose outcome is `failure` is replaced too, so that one fault is counted once.
    """
    context, waiting, busy, idle = multiprocessing.get_context(method), list(jobs), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                busy.append(idle.pop() if idle else Worker(context, work))
                busy[-1].begin(waiting.pop(0), failure)
            wait([worker.pipe for worker in busy], timeout=0.2)
            for worker in list(busy):
                if result := worker.result(seconds):
                    busy.remove(worker)
                    if result[0] == failure:
                        worker.stop()
                    if worker.process.is_alive():
                        idle.append(worker)
                    yield worker.job, *result
    finally:
        for worker in busy + idle:
            worker.stop()
