"""Makes the docs' tables from results.csv, between a page's marker comments."""

import re
from pathlib import Path

from benchmarks import cases, results
from benchmarks.runs import Run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md"]
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
HEADLINES = {
    "comfyui.steady/aimdo/12": "A FLUX step (23.8 GB), in ComfyUI",
    "comfyui.gguf/aimdo/8": "A FLUX step as GGUF Q8_0, in ComfyUI",
    "flux.step/aimdo/12": "A FLUX step, in diffusers",
    "pipeline.prompt/aimdo/16": "An image from a half-depth FLUX pipeline",
    "llama.graph/aimdo-packed/12": "Llama-3-8B (16.1 GB), packed, in a CUDA graph",
    "mixture.static/aimdo/16": "A 61 GB mixture of experts, with a static cache",
}
COUNTED_IN_TOKENS = re.compile(r"llama\.(?!long|drafted)|experts\.|mixture\.(?!prompt)")


def _speed(row, field="seconds"):
    if not row[field]:
        return ""
    if COUNTED_IN_TOKENS.match(row["case"]):
        return f"{1 / float(row[field]):.3g}"
    return f"{float(row[field]):.{3 if float(row[field]) < 1 else 2}f}"


def _with_unit(row, field="seconds"):
    return f"{_speed(row, field)} {'tokens/s' if COUNTED_IN_TOKENS.match(row['case']) else 's'}"


def _figure(field, form):
    return lambda row: row[field] and f"{float(row[field]):{form}}"


def _gpu(row):
    return row["gpu"].removeprefix("NVIDIA ").partition(" 80GB")[0]


def _best_peer(row, speed=_speed):
    """Only of those that were measured with it."""
    peers = [
        each
        for name, each in results.read().items()
        if Run.parse(name).is_peer_of(Run.parse(row["case"]))
        and (each["gpu"], each["commit"]) == (row["gpu"], row["commit"])
    ]
    if not (best := min(peers, key=lambda each: float(each["seconds"]), default=None)):
        return ""
    run = Run.parse(best["case"])
    looped = run.offloader == "comfy-aimdo" and run.family != "comfyui"
    return f"{speed(best)} ({run.offloader}{' in our own loop' * looped})"


def _headline_peer(row):
    text = _best_peer(row, _with_unit).replace("diffusers-group", "diffusers' group offload")
    return text or "None measured"


def _is_setting(case):
    """It is shown as a ratio to its baseline, so that each workload's figure stands once."""
    if not case.baseline or str(case.run) in ("flux.compiled/aimdo/16", "flux.step/aimdo/12"):
        return False
    return case.baseline.is_ours or case.run.offloader == "aimdo-no-engine"


def _named(patterns, with_peers=False):
    found = cases.select(patterns.split(), with_peers)
    return [str(each.run) for each in found if not _is_setting(each)]


HEADLINE = {
    "Workload": lambda row: HEADLINES[row["case"]],
    "GPU, free VRAM": lambda row: f"{_gpu(row)}, {Run.parse(row['case']).card_gib} GiB",
    "aimdo": lambda row: f"**{_with_unit(row)}**",
    "Best peer": _headline_peer,
    "Plain, on the whole card": lambda row: _with_unit(row, "plain_seconds"),
}
STEP, PLAIN = {"Step (s)": _speed}, {"Plain": lambda row: _speed(row, "plain_seconds")}
TOKENS, PEER = {"Tokens/s": _speed}, {"Best peer": _best_peer}
FLOOR = {"Time/floor": _figure("over_floor", ".2f")}
START = {"Start (s)": _figure("start_seconds", ".1f")}
RAM = {"Added RAM (GB)": _figure("added_ram_gb", ".1f")}
PRIVATE = {"Private RAM (GB)": _figure("private_ram_gb", ".2f")}
MISSES = {"Misses": _figure("miss_rate", ".0%")}
OVER_PLAIN = {
    "Time/plain": lambda row: f"{float(row['seconds']) / float(row['plain_seconds']):.2f}"
}
PROMPT = {
    "Prompt (s)": _figure("prompt_seconds", ".2f"),
    "Plain (s)": _figure("plain_prompt_seconds", ".2f"),
}
RATIO = {"Ratio": lambda row: f"{float(row['seconds']) / float(row['baseline_seconds']):.2f}"}
STEPS = "flux.[!sl]* flux.small video.step pipeline formats.gguf formats.fp8 formats.nf4 kernels"
# Each has its cases, and its columns.
TABLES = {
    "flux": (_named("flux.step", with_peers=True), STEP | FLOOR | START | RAM),
    "settings": ([str(case.run) for case in cases.CASES if _is_setting(case)], RATIO),
    "comfyui": (_named("comfyui.[!wtl]*", with_peers=True), STEP | PLAIN | START),
    "ram": (_named("derived saving disk"), STEP | PLAIN | START | PRIVATE),
    "steps": (_named(f"{STEPS} llama.drafted mixture.prompt"), STEP | PLAIN | FLOOR | PEER),
    "tokens": (_named("llama.[!cd]* experts"), TOKENS | PLAIN | FLOOR | PEER),
    "mixture": (_named("mixture.[!p]*"), TOKENS | PLAIN | FLOOR | MISSES | PEER),
    "spilling": (_named("video.frames_* vae comfyui.wan"), STEP | PLAIN | OVER_PLAIN | PEER),
    "training": (_named("training flux.lora*"), STEP | PLAIN | OVER_PLAIN | FLOOR | PEER),
    "contexts": (_named("llama.context_*"), PROMPT | TOKENS | PLAIN | FLOOR | PEER),
}


def _markdown(rows, columns):
    cells = [columns, *([cell(row) for cell in columns.values()] for row in rows)]
    heading, *lines = ("|" + "".join(f" {c} |" if c else " |" for c in line) for line in cells)
    return "\n".join([heading, "|" + "---|" * len(columns), *lines])


def table(name):
    """The GPU is named once if the rows share it, and else in a column."""
    recorded = results.read()
    if name == "headline":
        return _markdown([recorded[case] for case in HEADLINES], HEADLINE)
    names, columns = TABLES[name]
    rows = [recorded[case] for case in names if case in recorded]
    gpus, case = set(map(_gpu, rows)), {"Case": lambda row: f"`{row['case']}`"}
    if len(gpus) != 1:
        return _markdown(rows, case | {"GPU": _gpu} | columns)
    return _markdown(rows, {f"Case ({gpus.pop()})": case["Case"]} | columns)


def with_tables(text):
    return MARKED.sub(lambda found: f"{found[1]}{table(found[2])}\n{found[3]}", text)


def rewrite_pages():
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
