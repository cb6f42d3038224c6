"""The report's drawings, as SVG. The page's style sheet gives the colours."""

import math
from collections.abc import Callable, Sequence
from html import escape
from itertools import pairwise

from aimdo_core.base.sizes import format_size
from aimdo_core.device.history import Sample

from .snapshot import DeviceView, Layer

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 960, 64, 12, 14, 24
MAP_ROW_HEIGHT, MAP_LAYERS_PER_ROW, MAX_MAP_ROWS = 20, 128, 16
STALL_BARS = 120


def _svg(label: str, height: int, parts: Sequence[str]) -> str:
    body = "".join(parts)
    return f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{label}">{body}</svg>'


def _box(kind: str, box: tuple[float, float, float, float], tip: str) -> str:
    place = 'x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}"'.format(*box)
    return f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>'


def format_time(seconds: float) -> str:
    if seconds < 600:
        return f"{round(seconds, 2 if seconds < 10 else 1):g} s"
    return f"{seconds / 60:.0f} min" if seconds < 36000 else f"{seconds / 3600:.1f} h"


class _Plot:
    def __init__(self, samples: Sequence[Sample], height: int, low: float, high: float) -> None:
        self.height, self._low, self._high = height, low, high
        self.seconds = max(samples[-1].seconds, 0.01)

    def x(self, seconds: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * seconds / self.seconds

    def y(self, value: float) -> float:
        share = min(max((value - self._low) / (self._high - self._low), 0), 1)
        return self.height - BOTTOM - (self.height - TOP - BOTTOM) * share

    def axes(self, in_words: Callable[[float], str]) -> list[str]:
        parts = []
        for value in (self._low, (self._low + self._high) / 2, self._high):
            y = f"{self.y(value):.1f}"
            parts.append(f'<path class="grid" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>')
            parts.append(f'<text class="value" x="{LEFT - 6}" y="{y}">{in_words(value)}</text>')
        unit = 1 if self.seconds < 600 else 60 if self.seconds < 36000 else 3600
        power = unit * 10.0 ** math.floor(math.log10(self.seconds / unit / 8))
        step = next(power * each for each in (1, 2, 5, 10) if self.seconds / (power * each) <= 9)
        for tick in range(int(self.seconds * 0.98 / step) + 1):
            place = f'x="{self.x(tick * step):.1f}" y="{self.height - 6}"'
            parts.append(f'<text class="time" {place}>{format_time(tick * step)}</text>')
        return parts


def out_of_reach_bytes(device: DeviceView) -> int:
    """What others held throughout, if drawing it would leave little room for the rest."""
    least = min(sample.other_bytes for sample in device.samples)
    return least if device.total_bytes / 2 < least < device.total_bytes else 0


def memory(device: DeviceView) -> str:
    samples, hidden = device.samples, out_of_reach_bytes(device)
    stacks = [
        (each.aimdo_bytes, each.aimdo_bytes + each.torch_bytes, sum(each[1:4]) - hidden)
        for each in samples
    ]
    # An empty card would be most of the picture too.
    top = min(device.total_bytes - hidden, max(1.25 * max(stack[2] for stack in stacks), 1 << 20))
    plot = _Plot(samples, 220, 0, top)
    parts = plot.axes(lambda size: format_size(int(size)))
    for level, kind in ((2, "others"), (1, "torch"), (0, "resident")):
        points = [(samples[0].seconds, 0), (samples[-1].seconds, 0)]
        points[1:1] = [
            (each.seconds, stack[level]) for each, stack in zip(samples, stacks, strict=True)
        ]
        path = " ".join(f"{plot.x(seconds):.1f},{plot.y(size):.1f}" for seconds, size in points)
        parts.append(f'<polygon class="{kind}" points="{path}"/>')
    for event in device.evictions:
        tip = f"{format_size(event.size)} evicted: {event.cause}"
        parts.append(_box("eviction", (plot.x(event.began) - 2, 0, 4, TOP - 3), tip))
    return _svg("Device memory over time", plot.height, parts)


def stalls(samples: Sequence[Sample]) -> str:
    plot = _Plot(samples, 110, 0, 1)
    parts = plot.axes(lambda share: f"{share:.0%}")
    # Waits are read in bursts, once they are over, so short intervals would mislead.
    marks = [samples[0]]
    for sample in samples:
        if sample.seconds - marks[-1].seconds >= max(plot.seconds / STALL_BARS, 0.5):
            marks.append(sample)
    for before, after in pairwise([*marks[: max(1, len(marks) - 1)], samples[-1]]):
        stalled = after.stall_seconds - before.stall_seconds
        if stalled > 0 and after.seconds > before.seconds:
            left, top = plot.x(before.seconds), plot.y(stalled / (after.seconds - before.seconds))
            box = (left, top, plot.x(after.seconds) - left, plot.y(0) - top)
            parts.append(_box("streamed", box, f"waited {stalled:.3f} s"))
    return _svg("Share of time spent waiting for weights", plot.height, parts)


def layer_map(layers: Sequence[Layer]) -> str:
    """One strip, as long as the model's bytes, folded into rows."""
    rows = min(MAX_MAP_ROWS, -(-len(layers) // MAP_LAYERS_PER_ROW))
    scale = rows * WIDTH / sum(layer.size for layer in layers)
    parts, end = [], 0.0
    for layer in layers:
        begin, end = end, end + layer.size * scale
        tip = f"{layer.name}: {format_size(layer.size)}, {layer.state}"
        for row in range(int(begin / WIDTH), min(rows, int(end / WIDTH) + 1)):
            left, right = max(begin - row * WIDTH, 0), min(end - row * WIDTH, WIDTH)
            width = right - left - min(0.6, (right - left) / 4)
            parts.append(
                _box(layer.state, (left, row * MAP_ROW_HEIGHT, width, MAP_ROW_HEIGHT - 3), tip)
            )
    return _svg("Layers in the order of their use", rows * MAP_ROW_HEIGHT, parts)
