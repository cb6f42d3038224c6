"""A worker's process. Each line that it reads is a call of a method, which it answers."""

import faulthandler
import json
import os
import subprocess
import sys

from benchmarks.runs import ALLOCATORS


class EndedError(Exception):
    pass


class Process:
    def __init__(self, module, *arguments, allocator="native", under=(), stderr=None, **variables):
        self.name = " ".join(map(str, [module, *arguments]))
        self.process = subprocess.Popen(
            [*under, sys.executable, "-m", module, *map(str, arguments)],
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.log = stderr or sys.stdout

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        """Lets it exit by itself, and returns its status."""
        print(self.process.communicate("")[0], end="", file=self.log)
        return self.process.returncode

    def tell(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def hear(self):
        for line in self.process.stdout:
            if line.startswith('{"answer"'):
                return json.loads(line)["answer"]
            if line.startswith('{"note"'):
                print(json.loads(line)["note"], flush=True)
            elif line.strip():
                print(line, end="", file=self.log, flush=True)
        raise EndedError(f"{self.name} ended with {self.process.wait()}")

    def ask(self, *call):
        self.tell(*call)
        return self.hear()


def ask_all(processes, *call):
    for process in processes:
        process.tell(*call)
    return [process.hear() for process in processes]


def note(text):
    """The worker's side. This is shown at once, and the log only after a failure."""
    print(f"\n{json.dumps({'note': text})}", flush=True)


def serve(subject, patience_seconds=None):
    """The worker's side. A call that outlasts its patience ends it with every thread's stack, even
    if the GIL is never released."""
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if patience_seconds:
            faulthandler.dump_traceback_later(patience_seconds, exit=True)
        answer = getattr(subject, method)(*arguments)
        faulthandler.cancel_dump_traceback_later()
        print(f"\n{json.dumps({'answer': answer})}", flush=True)
