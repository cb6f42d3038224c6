"""Other programs, other aimdo processes, and several GPUs."""

import os
from pathlib import Path

import pytest

import aimdo
from aimdo_core.device import neighbours
from support import wait_until
from support.models import MIB, Runner, run_python
from support.neighbour import Neighbour


@pytest.mark.parametrize("running", [True, False], ids=["running", "idle"])
def test_another_program_gets_its_memory_and_we_recover_when_it_leaves(card, running):
    """On a GPU it takes 4 GiB, a headroom at a time: no process can see another's refusal."""
    unit = card.unit * (1 if card.device.type == "cpu" else 4)
    run = Runner(card, 80, unit)
    aimdo.configure(headroom=8 * unit)
    card.leave_free(100 * unit)
    assert run.step(3) == 0

    def room_has_come():
        if running:
            run.step()
        return card.free_bytes() >= 7 * unit

    for _ in range(16):
        wait_until(room_has_come)
        card.take(4 * unit)
    wait_until(room_has_come)
    assert 16 * unit <= run.stats.resident_bytes <= 32 * unit
    assert run.step(2) > 0
    card.give_back()
    card.leave_free(100 * unit - aimdo.stats().vram_bytes)
    assert run.step(5) == 0


@pytest.mark.slow_without_gpu
def test_two_processes_share_evenly_and_make_way_for_each_other(card):
    on_gpu = card.device.type != "cpu"
    name, unit = ("", 128 * MIB) if on_gpu else (f"aimdo-test-{os.urandom(6).hex()}", MIB)
    if on_gpu:
        card.leave_free(96 * unit)
    first, second = Neighbour(name, 128 * unit), Neighbour(name, 128 * unit)
    try:
        first.ask("start")
        first.wait_until(f"vbar.resident_bytes > {80 * unit}")
        second.ask("start")
        for each in (second, first):
            each.wait_until(f"{36 * unit} <= vbar.resident_bytes <= {50 * unit}")

        first.ask("busy.clear()")
        second.wait_until(f"vbar.resident_bytes > {72 * unit}")
        first.ask("busy.set()")
        first.wait_until(f"vbar.resident_bytes >= {36 * unit}")

        assert second.ask(f"allocate({70 * unit})") is None
        assert first.ask("vbar.resident_bytes") < 26 * unit
        first.leave()
        second.wait_until(f"vbar.resident_bytes >= {8 * unit}")
        second.leave()
    finally:
        for each in (first, second):
            each.process.kill()
            each.process.wait()
        for stem in (name, neighbours.table_name(name)) if name else ():
            for path in Path("/dev/shm").glob(f"{stem}-*"):
                path.unlink()


@pytest.fixture
def table():
    """A card's name, and the path of the table for it."""
    name = f"aimdo-test-{os.urandom(6).hex()}"
    path = Path(f"/dev/shm/{neighbours.table_name(name)}-{os.geteuid()}")
    yield name, path
    for each in (path, path.with_suffix(".other")):
        each.unlink(missing_ok=True)


@pytest.mark.tooling
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to], ids=["symbolic", "hard"])
def test_table_that_is_a_link_is_left_alone(table, link):
    name, path = table
    other = path.with_suffix(".other")
    other.write_text("someone's data")
    link(path, other)
    script = """if True:
        import sys, aimdo
        aimdo.backend()._runtime.shared_name = sys.argv[1]
        assert aimdo.VBAR(1).fault(0, 1)
    """
    result = run_python("-c", script, name)
    assert (result.returncode, result.stderr, other.read_text()) == (0, "", "someone's data")


@pytest.mark.tooling
def test_whatever_is_in_the_table_costs_only_time(table):
    script = """if True:
        import itertools, mmap, random, struct, sys, time, aimdo
        from support import cards, models
        aimdo.backend()._runtime.shared_name = sys.argv[1]
        card, chance = cards.open_card(), random.Random(0)
        run = models.Runner(card)
        assert run.step(2) == 0
        with open(sys.argv[2], "r+b") as file:
            seats = mmap.mmap(file.fileno(), 0)
        figures, streamed = [0, 1, 1 << 24, 1 << 47, 1 << 63, (1 << 64) - 1], 0
        for count, age in itertools.product([1, 2, 63, 64], [0, -(10**12), 10**10]):
            seats[:] = bytes(len(seats))
            for seat in range(count):
                owner, seen_at = chance.choice(figures), (time.monotonic_ns() - age) % (1 << 64)
                struct.pack_into(
                    "6Q", seats, 48 * seat, owner, seen_at, *chance.choices(figures, k=4)
                )
            card.library.aimdo_device_poll(card.context.handle)
            with card.tensor(1 << 20):
                streamed += run.step()
        assert streamed
        seats[:] = bytes(len(seats))
        assert run.step(70) == 0
    """
    result = run_python("-c", script, *table)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.tooling
def test_process_that_closes_its_memory_stops_asking_for_more(table):
    """Its entry outlives it by seconds, in which the next program would keep nothing resident."""
    script = """if True:
        import mmap, struct, sys, time, aimdo
        from support import cards
        aimdo.backend()._runtime.shared_name = sys.argv[1]
        card = cards.open_card()
        vbar = aimdo.VBAR(2 * card.context.total_bytes)
        for offset in range(0, vbar.size, vbar.page_size):
            with vbar.pinned(offset, 1):
                pass
        with open(sys.argv[2], "r+b") as file:
            entries = mmap.mmap(file.fileno(), 0)
        struct.pack_into("2Q", entries, 48, 1, time.monotonic_ns())  # a neighbour
        card.library.aimdo_device_poll(card.context.handle)
        lacking = lambda: struct.unpack_from("6Q", entries)[4]
        assert lacking() > 0
        vbar.close()
        assert lacking() == 0
    """
    result = run_python("-c", script, *table)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.tooling
def test_gpus_have_separate_budgets_and_an_unused_one_is_never_touched():
    script = """if True:
        import copy, time, torch, aimdo, aimdo_comfyui
        from support import cards, models
        MIB = 1 << 20
        card = cards.open_card()
        card.controls.aimdo_sim_add_second_card(16 * MIB)
        card.runtime.card_count = 2
        aimdo_comfyui.install()
        from comfy_aimdo import control, model_vbar
        assert control.init() and control.init_devices([0, 1])
        assert model_vbar.vbars_analyze(1) == 0
        control.deinit()
        first = models.Runner(card, 32)
        assert first.step(3) == 0
        aimdo.configure(headroom=0)
        aimdo.stats(), time.sleep(0.3)
        assert card.info().second_call_count == 0

        whole = card.context.limits.pinned_limit
        plain = models.stack(32)
        second, x = aimdo.offload(copy.deepcopy(plain), 1), torch.randn(512)
        assert card.context.limits.pinned_limit == whole // 2
        for _ in range(3):
            assert torch.equal(second(x), plain(x)) and first.step() == 0
        resident = aimdo.stats(second).resident_bytes
        assert 0 < resident < card.info().second_used_bytes <= 16 * MIB
        with card.tensor(card.context.total_bytes - 8 * MIB):
            assert first.stats.resident_bytes <= 8 * MIB
            assert aimdo.stats(second).resident_bytes == resident
            first.step()
        assert card.info().violations == 0
    """
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")
