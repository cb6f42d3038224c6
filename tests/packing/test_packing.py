"""compress=True: when weights are packed, what that gains, and that nothing else changes."""

import copy
import functools
import itertools
import threading

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.base.errors import ExhaustedError
from aimdo_core.engine import forms, repacker
from aimdo_core.packing import format, packer, unpacking
from aimdo_core.sources.extent import Extent
from aimdo_core.torch_compat.plain_tensors import bytes_of, storage_at
from support.models import MIB, run_python, save, stack

SHARE = pytest.approx(11.3 / 16, abs=0.01)


class Packing:
    """16 MiB of bfloat16 weights, each of whose steps is checked."""

    def __init__(self, card, limit, model=None, **options):
        self.model = stack(32).bfloat16() if model is None else model
        self.plain = copy.deepcopy(self.model).to(card.device)
        self.x = torch.randn(4, 512, device=card.device).bfloat16()
        aimdo.configure(vram_limit=limit)
        if options:
            self.model.to("meta")
        aimdo.offload(self.model, compress=True, **options)

    @property
    def share(self):
        figures = aimdo.stats(self.model)
        return 1 - figures.saved_bytes / figures.weight_bytes

    @torch.no_grad()
    def step(self, count=1):
        for _ in range(count):
            before = aimdo.stats(self.model).uploaded_bytes
            assert torch.equal(self.model(self.x), self.plain(self.x))
        return aimdo.stats(self.model).uploaded_bytes - before


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(forms, "PATIENCE_SECONDS_PER_BYTE", 0)


def test_more_stays_and_the_rest_moves_packed(card):
    run = Packing(card, "8MiB")
    assert run.share == SHARE
    streamed = run.step(5)
    figures = aimdo.stats(run.model)
    assert figures.resident_bytes > 1.3 * figures.vram_bytes
    assert streamed / (figures.weight_bytes - figures.resident_bytes) == SHARE
    assert "Saved by packing" in str(figures)
    assert aimdo.stats().vram_bytes <= 8 * MIB


def test_model_that_fits_only_packed_streams_nothing(card, tmp_path):
    run = Packing(card, "12MiB")
    assert run.step(2) == 0
    aimdo.report(tmp_path / "report.html")
    assert "Sequential, 16.0 MiB, packed into 11." in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("impatient")
def test_model_is_packed_only_while_it_would_not_fit(card):
    run = Packing(card, "24MiB")
    assert (run.step(10), run.share) == (0, 1)
    aimdo.configure(vram_limit="8MiB")
    run.step(2)
    assert run.share == 1
    run.step(3)
    assert run.share == SHARE
    aimdo.configure(vram_limit="14MiB")
    assert (run.step(15), run.share) == (0, SHARE)
    aimdo.configure(vram_limit="24MiB")
    assert (run.step(10), run.share) == (0, 1)


def test_limit_that_is_set_before_the_first_pass_packs_at_once(card):
    run = Packing(card, None)
    aimdo.configure(vram_limit="8MiB")
    run.step()
    assert run.share == SHARE


@pytest.mark.allocates
def test_packed_weights_give_way_and_return(card):
    run = Packing(card, None)
    aimdo.configure(vram_limit="12MiB")
    assert run.step(2) == 0
    aimdo.configure(headroom=card.free_bytes() - 32 * card.unit + 6 * MIB)
    with card.tensor(32 * card.unit):  # a round size, which no allocator has to spare
        assert run.step(2) > 0
    aimdo.configure(headroom=None)
    assert (run.step(4), run.share) == (0, SHARE)


@torch.no_grad()
def test_assigned_weight_stays_one_with_its_tensor(card):
    run = Packing(card, "8MiB")
    held = run.model[5].weight.clone()
    run.model.load_state_dict({"5.weight": held}, strict=False, assign=True)
    run.step(3)
    run.model[5].weight.fill_(2)
    assert (held == 2).all()
    held.data[:3] = 1
    run.plain[5].weight.copy_(held)
    run.step()


def test_what_would_not_shrink_stays_as_it_is(card):
    model = stack(32).bfloat16()
    noise = torch.randint(-(2**15), 2**15, (512, 512), dtype=torch.int16).view(torch.bfloat16)
    model[0].noise = nn.Parameter(noise)
    model[0].single = nn.Parameter(torch.randn(256, 512))
    model[0].outsize = nn.Parameter(torch.randn(2048, 512).bfloat16())
    model[0].odd = nn.Parameter(torch.randn(333, 301).bfloat16()[1:].T)
    run = Packing(card, "8MiB", model)
    run.step()
    packed = {
        name for name, p in model[0].named_parameters() if name != "bias" and p._weight.packed
    }
    assert packed == {"weight", "odd"}
    for got, expected in zip(model.parameters(), run.plain.parameters(), strict=True):
        assert torch.equal(got.view(torch.int16), expected.view(torch.int16))


@pytest.mark.usefixtures("impatient")
@torch.no_grad()
def test_edited_weight_is_packed_again_once_the_edits_stop(card):
    run = Packing(card, "8MiB")
    run.step()
    for _ in range(6):
        for each in (run.model, run.plain):
            each[3].weight.mul_(1.5)
        run.step()
        assert not run.model[3].weight._weight.packed
    run.step(5)
    assert run.share == SHARE
    assert run.model[3].weight._weight.packed


def test_state_dict_unpacks_nothing_and_restore_all(card, tmp_path):
    run = Packing(card, "8MiB")
    state, duplicate = run.model.state_dict(), copy.deepcopy(run.model)
    assert run.share == SHARE
    torch.save(state, tmp_path / "state")
    assert torch.equal(duplicate(run.x), run.plain(run.x))
    assert aimdo.stats(duplicate).saved_bytes == aimdo.stats(run.model).saved_bytes
    for got in (torch.load(tmp_path / "state"), aimdo.restore(run.model).state_dict()):
        for name, expected in run.plain.state_dict().items():
            assert type(got[name]) is torch.Tensor
            assert torch.equal(got[name].cpu(), expected.cpu())


@pytest.mark.usefixtures("impatient")
def test_checkpoint_is_packed_and_goes_back_to_its_file(card, tmp_path):
    model = stack(32).bfloat16()
    path = save(model.state_dict(), tmp_path / "model.safetensors")
    content = path.read_bytes()
    run = Packing(card, "8MiB", model, checkpoint=path)
    assert (run.step(3) > 0, run.share) == (True, SHARE)
    aimdo.configure(vram_limit=None)
    run.step(10)
    assert all(isinstance(layer.weight._weight.source, Extent) for layer in model)
    assert path.read_bytes() == content


def test_short_ram_leaves_weights_in_their_file(card, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(card.library, "aimdo_ram_room_for_copies", lambda: 0)
    model = stack(32).bfloat16()
    run = Packing(card, "8MiB", model, checkpoint=save(model.state_dict(), tmp_path / "model"))
    assert (run.step(2) > 0, run.share) == (True, 1)
    assert ["too little RAM" in message for message in caplog.messages].count(True) == 1


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (unpacking.Packed, "unpacked_on", torch.OutOfMemoryError),
        (packer, "bytes_in_huge_pages", ExhaustedError),
        (packer, "_upload", torch.OutOfMemoryError),
    ],
    ids=["self_test", "staging", "upload"],
)
def test_passing_lack_of_memory_leaves_only_that_model_unpacked(
    card, caplog, monkeypatch, owner, name, error
):
    def refuse(*arguments):
        raise error("no room")

    monkeypatch.setattr(
        repacker, "unpacker_for", functools.cache(unpacking.unpacker_for.__wrapped__)
    )
    with monkeypatch.context() as short:
        short.setattr(owner, name, refuse)
        first = Packing(card, "8MiB")
    assert (first.step(2) > 0, first.share) == (True, 1)
    assert ["too little RAM or VRAM" in message for message in caplog.messages] == [True]
    second = Packing(card, "8MiB")
    assert (second.step(2) > 0, second.share) == (True, SHARE)


@pytest.mark.parametrize(
    ("fault", "remedy"), [("raises", "Install triton"), ("lies", "supports this GPU")]
)
def test_kernel_that_cannot_run_is_said_once_and_weights_stream_unpacked(
    card, caplog, monkeypatch, fault, remedy
):
    def broken(shape):
        if fault == "raises":
            raise ImportError("No module named 'triton'")
        return lambda source, target, stream: None

    monkeypatch.setattr(unpacking, "_in_torch", broken)
    monkeypatch.setattr(unpacking, "_in_triton", lambda *arguments: broken)
    monkeypatch.setattr(unpacking, "hard_example", lambda: torch.randn(512).view(torch.uint8))
    monkeypatch.setattr(repacker, "unpacker_for", unpacking.unpacker_for.__wrapped__)
    runs = [Packing(card, "8MiB") for _ in range(2)]
    assert [(run.step(6) > 0, run.share) for run in runs] == [(True, 1)] * 2
    assert ["stream unpacked" in message for message in caplog.messages] == [True]
    assert remedy in caplog.text


def test_packing_that_is_interrupted_leaves_a_model_that_works(card, monkeypatch):
    counter, download = itertools.count(), packer._download

    def interrupt(*arguments):
        if next(counter) == 9:
            raise KeyboardInterrupt
        return download(*arguments)

    monkeypatch.setattr(packer, "_download", interrupt)
    run = Packing(card, None)
    aimdo.configure(vram_limit="8MiB")
    with pytest.raises(KeyboardInterrupt):
        run.step()
    assert 0.75 < run.share < 1
    run.step(2)


@pytest.mark.parametrize("pinned_limit", [None, 0])
def test_downloads_go_through_staging_that_is_small_beside_the_model(
    card, monkeypatch, pinned_limit
):
    sizes, download = set(), packer._download

    def measure(packed, library, staging):
        sizes.add(0 if staging is None else len(staging))
        return download(packed, library, staging)

    monkeypatch.setattr(packer, "_download", measure)
    aimdo.configure(pinned_limit=pinned_limit)
    shapes = [(512, 3072), (3072, 512)] * 8
    run = Packing(card, "24MiB", nn.Sequential(*(nn.Linear(*s) for s in shapes)).bfloat16())
    run.step()
    assert run.share == SHARE
    assert sizes == {0 if pinned_limit == 0 else 48 * MIB // 64 // packer.MAX_THREADS}


def test_threads_keep_running_while_the_form_changes(card, monkeypatch):
    monkeypatch.setattr(forms.Patience, "has_run_out", lambda *arguments: True)
    run, shares, errors = Packing(card, "8MiB", stack(12).bfloat16()), set(), []

    def work():
        try:
            run.step(30)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for limit in itertools.cycle(["4MiB", None]):
        aimdo.configure(vram_limit=limit)
        run.step(4)
        shares.add(run.share == 1)
        if len(shares) == 2 and not any(thread.is_alive() for thread in threads):
            break
    assert errors == []


def test_raw_pointers_unpack_the_model_and_stay_valid_together(card):
    run, seen = Packing(card, "8MiB"), []

    def launch(layer, inputs, output):
        addresses = [run.model[index].weight.data_ptr() for index in (1, 2, 3)]
        for index, address in enumerate(addresses, 1):
            there = bytes_of(storage_at(address, MIB // 2, card.device)).view(torch.bfloat16)
            seen.append(torch.equal(there, run.plain[index].weight.flatten()))

    run.model[0].register_forward_hook(launch)
    run.step(2)
    assert (seen, run.share) == ([True] * 6, 1)


def test_compress_must_be_true_false_or_none(card):
    with pytest.raises(TypeError, match="not True, False or None"):
        aimdo.offload(stack(1), compress="no")


def test_unpacker_equals_the_reference_for_every_size_and_density_of_escapes(card):
    unpack = unpacking.unpacker_for(card.context)
    for blocks, wild in itertools.product([1, 2, 3, 4, 5, 63, 1031], [0, 0.03, 0.5, 1]):
        values = torch.randn(blocks * 512).bfloat16().view(torch.int16)
        noise = torch.randint_like(values, -(2**15), 2**15)
        raw = noise.where(torch.rand(len(values)) < wild, values).view(torch.uint8).to(card.device)
        packed = unpacking.Packed(*format.pack(raw, 2 * len(raw), 7), unpack)
        assert torch.equal(packed.unpacked_on(card.context), raw)


@pytest.mark.no_fake_driver
@pytest.mark.slow
def test_ram_stays_near_the_raw_size_while_packing():
    script = """if True:
        import pathlib, torch, aimdo
        from support import models
        from aimdo_core.packing import packer
        def kib(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.partition(field + ":")[2].split()[0])
        aimdo.configure(vram_limit="32MiB")
        warm = aimdo.offload(models.stack(12, 16 << 20).bfloat16(), compress=True)
        if warm[0].weight.is_cpu:  # there each thread's device temporaries are in RAM too
            packer.MAX_THREADS = 1
        pool, before = torch.randn(1536, 1024).bfloat16(), kib("VmRSS")
        model = torch.nn.ParameterList(pool.clone() for _ in range(192))
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        aimdo.offload(model, compress=True)
        print((kib("VmHWM") - before) / (576 << 10), (kib("VmRSS") - before) / (576 << 10))
    """
    result = run_python("-c", script, MALLOC_MMAP_THRESHOLD_="131072")
    assert result.returncode == 0, result.stderr
    peak, afterwards = map(float, result.stdout.split())
    assert peak <= 1.1
    assert afterwards <= 0.75
