"""Words the report. Whatever a user or a driver has named is escaped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from aimdo_core import VERSION
from aimdo_core.base import errors
from aimdo_core.base.sizes import format_size

from .. import stats, verdict
from . import charts
from .snapshot import DeviceView, ModelView, Snapshot

LISTED_EVICTIONS = 50
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>aimdo report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">"""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{head}</th>" for head in heads)]
    lines += ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _legend(labels: dict[str, str]) -> str:
    keys = (f'<span><i class="{kind}"></i>{label}</span>' for kind, label in labels.items())
    return f'<p class="legend">{"".join(keys)}</p>'


def _model(model: ModelView) -> Iterator[str]:
    sizes = Counter[str]()
    for layer in model.layers:
        sizes[layer.state] += layer.size
    stored_bytes = sum(layer.stored_bytes for layer in model.layers)
    packed = f", packed into {format_size(stored_bytes)}" if stored_bytes < sizes.total() else ""
    yield f"<h3>{escape(model.name)}, {format_size(sizes.total())}{packed}</h3>"
    yield f'<p class="note">Verdict: {verdict.in_words(*model.verdict)}</p>'
    yield charts.layer_map(model.layers)
    yield _legend({state: f"{format_size(size)} {state}" for state, size in sorted(sizes.items())})
    yield f"<details><summary>All {len(model.layers)} weights, in the order of use</summary>"
    rows = ((layer.name, format_size(layer.size), layer.state) for layer in model.layers)
    yield _table(("Weight", "Size", "State"), rows) + "</details>"


def _device(device: DeviceView) -> Iterator[str]:
    yield f"<h2>{escape(device.name)}, {format_size(device.total_bytes)}</h2>"
    for model in device.models:
        yield from _model(model)

    yield "<h3>Memory</h3>" + charts.memory(device)
    hidden = charts.out_of_reach_bytes(device)
    others = f"others, beyond {format_size(hidden)} held throughout" if hidden else "others"
    yield _legend(
        {"resident": "weights", "torch": "torch", "others": others, "eviction": "eviction"}
    )
    yield "<h3>Stalls: the share of time spent waiting for weights</h3>"
    yield charts.stalls(device.samples)

    if (spilled := device.spilled).moved_bytes:
        sizes = (spilled.spilled_bytes, spilled.locked_bytes, spilled.moved_bytes)
        heads = ("In RAM now", "RAM held for them", "Moved so far", "Waited so far")
        yield "<h3>Activations and caches that spill</h3>"
        yield _table(heads, [(*map(format_size, sizes), f"{spilled.waited_seconds:.2f} s")])

    events = device.evictions[-LISTED_EVICTIONS:]
    shown = f": the last {len(events)}" if len(events) < len(device.evictions) else ""
    yield f"<h3>Evictions{shown}</h3>"
    rows = ((charts.format_time(each.began), format_size(each.size), each.cause) for each in events)
    yield _table(("At", "Evicted", "Cause"), rows) if events else "<p>None.</p>"


def render(snapshot: Snapshot) -> str:
    figures = snapshot.figures
    words = verdict.in_words(figures.verdict, figures.lacking_bytes)
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    cells = (f"<div><dt>{name}<dd>{value}</div>" for name, value in stats.table_of(figures))
    parts = [
        f"{_HEAD}<style>{style}</style><h1>aimdo report</h1>",
        f'<p class="verdict">Verdict: {words}</p>',
        f"<dl>{''.join(cells)}</dl>",
        *(f'<p class="warning">Warning: {escape(text)}</p>' for text in errors.warnings_given()),
        *(part for device in snapshot.devices for part in _device(device)),
        f'<p class="note">aimdo {VERSION}</p></html>\n',
    ]
    return "\n".join(parts)
