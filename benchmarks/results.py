"""results.csv, which has the latest figures of each case. Earlier ones are in git's history."""

import csv
import subprocess
import sys
from pathlib import Path

from benchmarks.cases import CASES

FILE = Path(__file__).with_name("results.csv")
SOURCE = ["case", "gpu", "bus_gb_per_second", "commit"]
# What the docs' tables show. `--json` keeps the rest.
FIGURES = [
    *("seconds", "plain_seconds", "baseline_seconds", "over_floor"),
    *("start_seconds", "added_ram_gb", "private_ram_gb", "miss_rate"),
    *("prompt_seconds", "plain_prompt_seconds"),
]


def read():
    """Each case's row, by name. A field is empty if it is unknown or does not apply."""
    with FILE.open(newline="", encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def current_commit():
    """Asked before anything runs, so that a long run is not lost for want of it."""
    command = ["git", "-C", FILE.parent, "rev-parse", "--short=7", "HEAD"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"--record needs a git checkout, to name the commit: {result.stderr.strip()}")
    return result.stdout.strip()


def _row(outcome, commit):
    figures = outcome.figures | {"over_floor": outcome.value("seconds/floor")}
    figures |= {f"{name}_seconds": each["seconds"] for name, each in outcome.references.items()}
    figures["plain_prompt_seconds"] = outcome.references.get("plain", {}).get("prompt_seconds")
    row = {name: f"{figures[name]:.4g}" for name in FIGURES if figures.get(name) is not None}
    source = (outcome.case.run, figures["gpu"], f"{figures['bus_gb_per_second']:.0f}", commit)
    return row | dict(zip(SOURCE, map(str, source), strict=True))


def record(outcome, commit):
    """Replaces a listed case's row, if it ran, was timed and was not wrong."""
    if not (outcome.ran and outcome.is_right and "seconds" in outcome.figures):
        return
    rows = read() | {str(outcome.case.run): _row(outcome, commit)}
    with FILE.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, SOURCE + FIGURES, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for case in CASES if (name := str(case.run)) in rows)
