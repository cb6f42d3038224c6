"""Runs a command as a child that signals reach, and then ends this process as that one ended."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

if sys.platform == "win32":
    _EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation, of 18 words with flags in the third
    _KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000

    def _end_with_us(child: "subprocess.Popen[bytes]") -> None:
        kernel, limits = ctypes.WinDLL("kernel32"), (ctypes.c_uint64 * 18)()
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits[2] = _KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(int(vars(child)["_handle"])))

    def run(command: list[str], afterwards: Callable[[], None]) -> int:
        for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends the child its own
            signal.signal(number, lambda *_: None)
        child = subprocess.Popen(command, close_fds=False)
        _end_with_us(child)
        status = child.wait()
        afterwards()
        return ctypes.c_int32(status).value  # which is all that sys.exit takes

else:
    import resource

    _PR_SET_PDEATHSIG = 1
    _PASSED_ON = {
        *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
        *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    }

    def run(command: list[str], afterwards: Callable[[], None]) -> int:
        awaited, prctl = {*_PASSED_ON, signal.SIGCHLD}, ctypes.CDLL(None).prctl
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, none comes
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

        child = subprocess.Popen(command, close_fds=False, preexec_fn=prepare)
        while (status := child.poll()) is None:
            sent = signal.sigwaitinfo(awaited)
            # The terminal sends its keys' signals to the child too.
            is_key = sent.si_signo in (signal.SIGINT, signal.SIGQUIT) and sent.si_code > 0
            if sent.si_signo in _PASSED_ON and not is_key:
                child.send_signal(sent.si_signo)
        afterwards()
        if status < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the child's
            with suppress(OSError):  # SIGKILL has no handler
                signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
            os.kill(os.getpid(), -status)
        return status if status >= 0 else 128 - status
