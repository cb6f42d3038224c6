"""The table, the verdict, the report, the log and progress."""

import io
import logging
import re
import subprocess
import threading
import time
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.backend.native import Pass
from aimdo_core.base import progress
from aimdo_core.device import history
from aimdo_core.diagnostics import verdict
from aimdo_core.diagnostics.report import snapshot
from support import wait_until
from support.models import MIB, Runner, run_python, save, stack


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_stats_read_as_a_table_that_ends_with_a_verdict(card):
    run = Runner(card)
    assert str(run.stats).splitlines()[-1].startswith("Verdict: none yet")
    run.step(2)
    lines = [" ".join(line.split()) for line in str(run.stats).splitlines()]
    assert lines[:2] == ["Weights 16.0 MiB", "Resident 16.0 MiB"]
    assert lines[-1] == "Verdict: it fits. Nothing streams."
    assert (aimdo.stats().verdict, aimdo.stats().lacking_bytes) == ("fits", 0)


@pytest.mark.sim
def test_slow_bus_is_named_and_the_memory_that_it_asks_for_removes_the_stall(card):
    aimdo.configure(vram_limit="12MiB")
    run = Runner(card)
    card.delay_uploads(0.005)
    streamed = run.step(4)
    figures = aimdo.stats()
    assert figures.verdict == "bus"
    assert streamed / 2 < figures.lacking_bytes <= streamed
    assert re.search(r"limited by the bus. About \d\.\d MiB more VRAM", str(figures))
    aimdo.configure(vram_limit=12 * MIB + figures.lacking_bytes)
    run.step(4)
    assert run.stats.verdict == "fits"


@pytest.mark.fake_driver(machines=[("rocm", "linux")])
def test_uploads_that_hold_up_the_host_are_named_as_the_bus(card):
    aimdo.configure(vram_limit="8MiB", pinned_limit=0)
    run = Runner(card)
    card.delay_uploads(0.005)
    run.step(3)
    assert run.stats.verdict == "bus"


def test_slow_layers_are_named_as_compute(card):
    def compute(*arguments):
        time.sleep(0.04) if card.device.type == "cpu" else torch.cuda._sleep(20_000_000)

    aimdo.configure(vram_limit="6MiB")
    run = Runner(card, 8)
    run.step(3)
    for layer in run.model:
        layer.register_forward_hook(compute)
    assert run.step(2) > 0
    assert (run.stats.verdict, run.stats.lacking_bytes) == ("compute", 0)


@pytest.mark.tooling
def test_slow_disk_is_named(tmp_path):
    slow_reads = """#include <sys/syscall.h>
    #include <unistd.h>
    ssize_t pread(int file, void *to, size_t size, off_t at) {
        usleep(size / 200);
        return syscall(SYS_pread64, file, to, size, at);
    }"""
    library = tmp_path / "slow.so"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library], input=slow_reads.encode(), check=True
    )
    script = """if True:
        import sys, torch, aimdo
        from support import models
        aimdo.configure(vram_limit="8MiB", pinned_limit="1MiB")
        model = aimdo.offload(models.stack().to("meta"), checkpoint=sys.argv[1])
        for _ in range(3):
            model(torch.ones(512))
        print(aimdo.stats())
    """
    path = save(stack().state_dict(), tmp_path / "model.safetensors")
    result = run_python("-c", script, path, LD_PRELOAD=str(library))
    assert "Verdict: limited by the disk" in result.stdout, result.stdout + result.stderr


def test_memory_asked_for_is_the_share_of_the_streamed_bytes_that_was_waited_for():
    timed = Pass(duration_ns=250, stall_ns=75, uploaded_bytes=1000)
    assert verdict.judge_pass(timed, 5000) == ("bus", 300)
    assert verdict.judge_pass(timed, 100) == ("bus", 100)


def test_report_maps_the_layers_and_keeps_their_names_as_text(card, tmp_path):
    names = [
        '<script>alert("x")</script>',
        "</title></svg><img src=x onerror=y>",
        "&amp;",
        "層\udc80",
    ]
    model = type("<b>Model</b>", (nn.Sequential,), {})()
    for index, layer in enumerate(stack(12)):
        model.add_module(f"{names[index % 4]}{index}", layer)
    aimdo.configure(vram_limit="8MiB")
    aimdo.offload(model)
    for _ in range(3):
        model(torch.ones(512, device=card.device))
    aimdo.report(tmp_path / "report.html")

    page = Page(tmp_path / "report.html")
    assert not {"script", "img", "b", "link", "a"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert {f"{names[0]}0.weight", f"{names[1]}1.weight", f"{names[2]}2.weight"} <= set(page.texts)
    assert "<b>Model</b>, 12.0 MiB" in page.texts
    resident = aimdo.stats(model).resident_bytes // MIB
    assert 0 < resident < 12
    assert (page.texts.count("resident"), page.texts.count("streamed")) == (resident, 12 - resident)
    assert list(tmp_path.iterdir()) == [tmp_path / "report.html"]


def test_report_gives_each_eviction_its_cause_and_follows_memory(card, tmp_path):
    unit = card.unit
    run = Runner(card, 64, unit)
    aimdo.configure(headroom=0)
    card.leave_free(72 * unit)
    run.step()
    record = history.History(card.context)

    def note():
        time.sleep(history.FIRST_INTERVAL_SECONDS)
        card.library.aimdo_device_poll(card.context.handle)
        record.note()

    note()  # as a device does, before the background thread can take a sample without torch's share
    card.context.history = record
    with card.tensor(24 * unit):
        note()
        aimdo.configure(headroom=8 * unit)
        note()
        card.take(6 * unit)
        note()
        (device,) = snapshot.take().devices
        aimdo.report(tmp_path / "report.html")
    causes = ["torch allocated", "a setting changed", "another program or library took memory"]
    assert [event.cause for event in device.evictions] == causes
    assert set(causes) <= set(Page(tmp_path / "report.html").texts)
    first, last = device.samples[0], device.samples[-1]
    assert sum(event.size for event in device.evictions) == first.aimdo_bytes - last.aimdo_bytes
    assert last.torch_bytes - first.torch_bytes == pytest.approx(24 * unit, abs=unit)
    assert last.other_bytes - first.other_bytes == pytest.approx(6 * unit, abs=unit)


def test_background_thread_records_without_waiting_for_torchs_allocator(card, monkeypatch):
    """That wait keeps the GIL, which tools such as compute-sanitizer take inside driver calls."""
    runtime, askers = card.context.runtime, set()
    for name in ("reserved_bytes", "idle_cache_bytes"):
        monkeypatch.setattr(runtime, name, lambda _: askers.add(threading.current_thread()) or 0)
    record = card.context.history = history.History(card.context)
    run = Runner(card)
    run.step()
    count = len(record._samples)  # not samples(), which asks torch and so puts off the next asking
    wait_until(lambda: len(record._samples) >= count + 2)
    assert askers == {threading.current_thread()}


@pytest.mark.parametrize("user", ["model", "vbar"])
def test_torchs_share_follows_passes_however_seldom_samples_are_due(card, monkeypatch, user):
    aimdo.configure(vram_limit="8MiB")
    run, vbar = Runner(card), aimdo.VBAR(64 * MIB)
    record = card.context.history = history.History(card.context)
    record._due_at = float("inf")
    monkeypatch.setattr(card.context.runtime, "reserved_bytes", lambda _: 12345)
    if user == "model":
        run.step()
    else:
        assert vbar.fault(0, vbar.size) is None
    assert record._torch_bytes == 12345


def test_recording_is_bounded_and_keeps_the_whole_run_and_its_deepest_squeeze(card):
    record = history.History(card.context)
    for count in range(20 * history.MAX_SAMPLES):
        record._due_at = 0
        record._measure = lambda at=count: history.Sample(at, at != 777, 0, 0, 0, ())
        record.note()
    samples = record.samples()
    assert len(samples) <= history.MAX_SAMPLES
    assert (samples[0].seconds, samples[-1].seconds) == (0, count)
    assert 777 in [sample.seconds for sample in samples]


def test_report_replaces_only_a_page(tmp_path):
    checkpoint = save({"a": torch.ones(1)}, tmp_path / "model.safetensors")
    disguised = tmp_path / "short.safetensors"
    disguised.write_bytes(b"<\0\0\0\0\0\0\0{")
    for path in (checkpoint, disguised, tmp_path):
        with pytest.raises(aimdo.AimdoError, match="is not a web page: choose another name"):
            aimdo.report(path)
    with pytest.raises(aimdo.AimdoError, match="a folder that exists"):
        aimdo.report(tmp_path / "absent" / "report.html")
    with pytest.raises(TypeError, match="pass a file's path"):
        aimdo.report(None)
    for _ in range(2):
        aimdo.report(str(tmp_path / "report.html"))
    assert "aimdo report" in Page(tmp_path / "report.html").texts


def test_offloading_is_logged(card, caplog):
    with caplog.at_level(logging.INFO, "aimdo"):
        aimdo.offload(stack(2))
    assert caplog.messages == [f"aimdo: offloaded 2.0 MiB of Sequential to {card.device}"]


@pytest.mark.parametrize("terminal", [True, False])
def test_long_loads_show_progress_only_on_a_terminal(card, tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    path = save(stack(4).state_dict(), tmp_path / "model.safetensors")

    def load():
        model = aimdo.offload(stack(4).to("meta"), checkpoint=path)
        for _ in range(2):
            model(torch.ones(512, device=card.device))
        aimdo.restore(model)

    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    load()
    assert screen.getvalue() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    load()
    ends = re.findall(r"aimdo: (\w+) weights \[#+\] 100% of 4.0 MiB\n", screen.getvalue())
    assert ends == (["loading", "reading"] if terminal else [])
