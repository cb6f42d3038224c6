"""What `aimdo run` does in its own way on each system. No process here imports torch."""

import os
import subprocess
import sys

from support.commands import AIMDO_RUN, LIMITS, NOTHING, SHOW_LIMITS, start


def test_shell_script_passes_on_options_and_status(tmp_path):
    (tmp_path / "a program.py").write_text(f"import sys; {SHOW_LIMITS}; print(sys.argv[1:])")
    script, line = tmp_path / "start", f'"{sys.executable}" "{tmp_path / "a program.py"}"'
    if os.name == "nt":
        script.with_suffix(".bat").write_text(f"@{line} %*\n@exit /b 7\n")
    else:
        script.write_text(f'#!/bin/sh\n{line} "$@"\nexit 7\n')
        script.chmod(0o755)
    result = start(
        *AIMDO_RUN,
        "--ram-limit=1KiB",
        "start" + ".bat" * (os.name == "nt"),
        "a b",
        PATH=str(tmp_path),
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{LIMITS}['a b']\n", NOTHING)


def test_program_ends_when_aimdo_run_is_killed():
    command = [*AIMDO_RUN, "-c", "import time; print(flush=True); time.sleep(100); print('alive')"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == b""
