"""With no virtual memory, no hooks or no page-locking: the same results, and one message."""

import json

import pytest

import aimdo
from support.models import MIB, Runner, run_python

WITHOUT_VIRTUAL_MEMORY = """if True:
    import copy, sys, pathlib, torch, aimdo
    from support import cards, models
    from torch import nn
    card = cards.open_card()
    widths = [700, 300, 1100, 64, 900, 1500, 250] * 3
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    path = models.save(model.state_dict(), pathlib.Path(sys.argv[1], "model.safetensors"))
    plain, x = copy.deepcopy(model).to(card.device), torch.randn(4, 700, device=card.device)
    aimdo.offload(model)
    empty = aimdo.offload(copy.deepcopy(plain).to("meta"), checkpoint=path)

    @torch.no_grad()
    def step(each, count):
        for _ in range(count):
            before = aimdo.stats(each).uploaded_bytes
            assert torch.equal(each(x), plain(x))
        card.audit()
        return aimdo.stats(each).uploaded_bytes - before

    assert step(model, 2) == 0
    aimdo.configure(vram_limit="24MiB")
    assert aimdo.stats().vram_bytes <= 24 << 20
    assert 0 < step(model, 5) < aimdo.stats(model).weight_bytes
    aimdo.configure(pinned_limit=0)  # or HIP would add a warning of its own
    assert step(empty, 5) > 0
    aimdo.restore(empty)
    aimdo.configure(vram_limit="6MiB", pinned_limit=None)
    assert step(model, 3) > 0
    aimdo.configure(vram_limit=None)
    assert step(model, 4) == 0
    with aimdo.VBAR("8MiB") as vbar:
        assert vbar.fault(0, 1) is None
    aimdo.restore(model)
    card.check_clean()
"""


def test_without_virtual_memory_by_choice_it_runs_the_same_and_says_nothing(tmp_path):
    result = run_python("-c", WITHOUT_VIRTUAL_MEMORY, tmp_path, AIMDO_VIRTUAL_MEMORY="0")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.fake_driver
def test_gpu_without_virtual_memory_runs_the_same_with_one_message(tmp_path):
    options = json.dumps({"no_virtual_memory": 1})
    result = run_python("-c", WITHOUT_VIRTUAL_MEMORY, tmp_path, FAKE_DRIVER_OPTIONS=options)
    assert result.returncode == 0, result.stderr
    assert ["no working virtual memory API" in line for line in result.stderr.splitlines()] == [
        True
    ]


@pytest.mark.sim
def test_without_hooks_it_warns_once_and_polls():
    script = """if True:
        import torch, aimdo
        from support import cards, models
        from aimdo_core.base import background
        background.POLL_SECONDS = 1000
        runtime = aimdo.backend()._runtime
        prepare, runtime.provoke_allocation = runtime.prepare, lambda *arguments: None

        def prepare_beside_another_program(*arguments):
            prepare(*arguments)
            runtime.controls.aimdo_sim_allocate_unseen(64 << 20)

        runtime.prepare = prepare_beside_another_program
        card = cards.open_card()
        run = models.Runner(card, 64)

        def activations(layer, inputs):
            if card.controls.aimdo_sim_allocate_unseen(size):
                raise torch.OutOfMemoryError
            card.controls.aimdo_sim_free(size)

        run.model[-1].register_forward_pre_hook(activations)
        size = 8 << 20
        run.step(3)
        assert run.stats.resident_bytes > 48 << 20
        size = 14 << 20
        try:
            run.step()
        except torch.OutOfMemoryError:
            print("out of memory")
        run.step(3)
        card.leave_free(0)
        size = 0
        run.step(3)
        print(card.free_bytes() >= 16 << 20)
    """
    result = run_python("-c", script, AIMDO_SIM_VRAM="128MiB")
    assert result.stdout.splitlines() == ["out of memory", "True"], result.stderr
    assert ["cannot see torch's" in line for line in result.stderr.splitlines()] == [True]


@pytest.mark.sim
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("lock_host", "would not page-lock"),
        ("allocate_locked", "no page-locked staging"),
        ("locked_upload", "repeated from ordinary memory"),
    ],
)
def test_refused_page_locking_costs_speed_and_one_warning(card, caplog, call, message):
    aimdo.configure(vram_limit="8MiB")
    card.fail(call, times=10**6)
    assert Runner(card).step(4) > 8 * MIB
    assert [message in text for text in caplog.messages] == [True]
