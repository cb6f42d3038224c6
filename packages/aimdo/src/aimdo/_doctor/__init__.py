"""`aimdo doctor`: what this machine has, and whether aimdo works on it."""

import io
import json
import sys
from dataclasses import asdict

from . import kernels, survey, text


def run(as_json: bool) -> int:
    report = survey.survey_software()
    if not as_json:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the code page
        # Now, in case a driver takes the process down.
        print(text.software(report), flush=True)
    if not report.problems:
        survey.examine_devices(report)
        kernels.examine(report)
    if as_json:
        print(json.dumps({"ok": not report.problems, **asdict(report)}, indent=2))
    else:
        print(text.devices_and_verdict(report))
    return 1 if report.problems else 0
