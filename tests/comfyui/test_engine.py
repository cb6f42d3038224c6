"""ComfyUI's models on the engine, used in every way that its layers and add-ons use them."""

import copy
import ctypes
import gc
import sys
import threading
import time
import types
import weakref

import pytest
import torch
from comfy_aimdo import model_vbar
from comfy_aimdo.model_mmap import ModelMMAP
from torch import nn

import aimdo
from aimdo_comfyui import _comfy
from aimdo_comfyui._engine import hooks, managed_model
from aimdo_core.base.errors import warnings_given
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from . import client
from .client import LAYER_BYTES, WIDTH, DynamicPatcher, MovingPatcher

LAYERS = 24
MODEL_BYTES = LAYERS * LAYER_BYTES
USES = [client.promptly, client.never_unpinning, client.in_blocks, client.all_at_once]


@pytest.fixture(autouse=True)
def small_card(machine, monkeypatch):
    monkeypatch.setattr(managed_model, "SPARE_RAM_BYTES", 0)
    aimdo.configure(vram_limit=2 * MODEL_BYTES // 3)
    with torch.no_grad():
        yield
    end_node()


@pytest.fixture
def x(card):
    return torch.randn(4, WIDTH).to(card.device)


def build():
    return nn.Sequential(*(client.Layer() for _ in range(LAYERS)))


def end_node():
    model_vbar.vbars_reset_watermark_limits()


def resident_result(model, x, patches=()):
    for name, layer in model.named_children():
        weight, bias = (each.to(x.device, copy=True) for each in (layer.weight, layer.bias))
        x = client.apply(x, (dict(patches).get(name, torch.clone)(weight), bias))
    return x


class Scaling:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, weight):
        self.calls += 1
        return weight.mul_(self.factor)

    def on(self, names, suffix=""):
        return {f"{name}{suffix}": self for name in names}


@pytest.mark.parametrize("first", USES)
@pytest.mark.parametrize("second", USES)
def test_any_use_after_any_other_streams_and_patches_once(card, x, first, second):
    model, scaling = build(), Scaling(1.5)
    patches = scaling.on(range(0, LAYERS, 2))
    expected, scaling.calls = resident_result(model, x, patches), 0
    patcher = DynamicPatcher(model, card.device, patches).load()
    for use in (first, first, first, second, second, first):
        assert torch.equal(patcher.step(use, x), expected)
        assert card.context.transfers().lease_count == 0
    assert scaling.calls == len(patches)
    assert 0 < model.vbar.loaded_size() == model_vbar.vbars_analyze() < MODEL_BYTES


@pytest.mark.parametrize("function", ["lease_all", "_keep", "take", "hold"])
def test_ctrl_c_as_a_layer_is_leased_leaves_no_lease(card, x, function):
    def interrupt(frame, event, argument):
        if (event, frame.f_code.co_name) == ("return", function):
            raise KeyboardInterrupt

    def interrupted(model, x):
        sys.setprofile(interrupt)
        try:
            return client.promptly(model, x)
        finally:
            sys.setprofile(None)

    model = build()
    expected, patcher = resident_result(model, x), DynamicPatcher(model, card.device).load()
    for _ in range(2):
        patcher.step(client.promptly, x)
    with pytest.raises(KeyboardInterrupt):
        patcher.step(interrupted, x)
    assert card.context.transfers().lease_count == 0
    assert torch.equal(patcher.load().step(client.promptly, x), expected)


def test_ctrl_c_as_a_step_ends_still_ends_its_call(card, x):
    def interrupt(frame, event, argument):
        if (event, frame.f_code.co_name) == ("call", "leave_call"):
            raise KeyboardInterrupt

    patcher = DynamicPatcher(build(), card.device).load()
    try:
        with pytest.raises(KeyboardInterrupt):
            patcher.step(lambda model, x: sys.setprofile(interrupt), x)
    finally:
        sys.setprofile(None)
    assert not card.library.aimdo_thread_runs_a_model()


@pytest.mark.spills
def test_activations_that_outgrow_the_card_spill(card, x):
    def with_skips(model, x):
        kept = []
        for layer in model:
            with layer.tensors() as tensors:
                x = client.apply(x, tensors)
            kept.append(x.repeat(4 * card.unit // x.nbytes, 1))
        return sum(kept)

    model = build()
    expected = sum(
        resident_result(model[:count], x).repeat(4 * card.unit // x.nbytes, 1)
        for count in range(1, LAYERS + 1)
    )
    patcher = DynamicPatcher(model, card.device).load()
    aimdo.configure(headroom=card.unit)
    card.leave_free(40 * card.unit)
    for _ in range(2):
        assert torch.equal(patcher.step(with_skips, x), expected)
        assert aimdo.stats().verdict == "spill"


def test_first_step_uploads_while_the_host_is_busy_and_uploads_nothing_twice(card, x):
    def stalling(model, x):
        x = client.promptly(model[:1], x)
        while model.vbar.loaded_size() < MODEL_BYTES // 4:
            time.sleep(0.01)
        return client.promptly(model[1:], x)

    model = build()
    expected, before = resident_result(model, x), aimdo.stats().uploaded_bytes
    assert torch.equal(DynamicPatcher(model, card.device).load().step(stalling, x), expected)
    assert aimdo.stats().uploaded_bytes - before < 1.2 * MODEL_BYTES
    assert "aimdo-preloading" not in [thread.name for thread in threading.enumerate()]


def test_prompt_layers_get_plain_tensors_except_under_autograd(card, x):
    patcher = DynamicPatcher(build(), card.device).load()
    for _ in range(2):
        patcher.step(client.promptly, x)
    with patcher.model[0].tensors() as (weight, _):
        assert type(weight) is torch.Tensor
    with torch.enable_grad():
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        patcher.step(client.promptly, inputs[0]).sum().backward()
        resident_result(patcher.model, inputs[1]).sum().backward()
    assert torch.equal(inputs[0].grad, inputs[1].grad)


def test_weights_stay_in_the_file_and_patches_come_and_go(card, x, tmp_path):
    model, path = build(), tmp_path / "weights"
    contents = ctypes.string_at(model[0].weight.data_ptr(), LAYER_BYTES) * LAYERS
    path.write_bytes(contents)
    mapping = ModelMMAP(path)
    for at, layer in enumerate(model):
        values = host_bytes_at(mapping.get() + at * LAYER_BYTES, LAYER_BYTES, mapping)
        layer.weight = nn.Parameter(values.view(torch.float32).view(WIDTH, WIDTH), False)
    for patches in ({}, Scaling(2).on([1, 2]), Scaling(3).on([2]), {}):
        patcher = DynamicPatcher(model, card.device, patches).load()
        for _ in range(3):
            assert torch.equal(patcher.step(client.promptly, x), resident_result(model, x, patches))
        segments = managed_model.managed_models[model].proxies.model.segments.in_order
        assert sum(each.source.takes_ram for each in segments()) == len(patches)
    assert path.read_bytes() == contents


def test_patch_that_fails_halfway_is_not_kept(card, x):
    def failing(weight):
        weight.zero_()
        raise torch.OutOfMemoryError

    model = build()
    patcher = DynamicPatcher(model, card.device, {"3": failing}).load()
    with pytest.raises(torch.OutOfMemoryError):
        patcher.step(client.promptly, x)
    end_node()
    patcher.patches = Scaling(2).on([3])
    expected = resident_result(model, x, patcher.patches)
    assert torch.equal(patcher.load().step(client.promptly, x), expected)


def test_function_that_writes_to_its_weight_starts_afresh_each_time(card, x):
    model = build()
    model[0].weight_function = [Scaling(2)]
    expected = resident_result(model, x, Scaling(2).on([0]))
    patcher = DynamicPatcher(model, card.device).load()
    assert all(torch.equal(patcher.step(client.promptly, x), expected) for _ in range(4))


def test_replaced_and_tied_weights_are_followed(card, x):
    model = build()
    patcher = DynamicPatcher(model, card.device).load()
    patcher.step(client.promptly, x)
    model[1].weight = model[0].weight
    assert torch.equal(patcher.load().step(client.promptly, x), resident_result(model, x))
    assert aimdo.stats().weight_bytes == MODEL_BYTES - LAYER_BYTES


def test_next_nodes_model_has_the_memory_at_once(card, x):
    patchers = [DynamicPatcher(build(), card.device) for _ in range(2)]
    for patcher in patchers * 2:
        patcher.load().step(client.promptly, x)
        end_node()
        assert patcher.model.vbar.loaded_size() >= MODEL_BYTES // 3


def test_memory_is_freed_in_part_or_whole_and_with_the_model(card, x):
    patcher = DynamicPatcher(build(), card.device).load()
    patcher.step(client.promptly, x)
    vbar, expected = patcher.model.vbar, resident_result(patcher.model, x)
    before = vbar.loaded_size()
    assert before - vbar.free_memory(LAYER_BYTES) == vbar.loaded_size() <= before - LAYER_BYTES
    assert vbar.loaded_size() == vbar.free_memory(1e32) > 0
    assert aimdo.stats().weight_bytes == 0
    assert torch.equal(patcher.load().step(client.promptly, x), expected)
    model = weakref.ref(patcher.model)
    gc.disable()  # ComfyUI takes a model that only the collector frees for a leak
    try:
        del patcher, vbar
        assert model() is None
        assert not managed_model.managed_models
    finally:
        gc.enable()


def test_resting_model_gives_up_its_patched_weights_for_ram(card, x):
    scaling = Scaling(2)
    patcher = DynamicPatcher(build(), card.device, scaling.on([0, 1])).load()
    expected = patcher.step(client.promptly, x)

    def free(*subsets):
        return hooks._free_ram(lambda *arguments: 0, patcher, 1 << 30, *subsets)

    assert free() == 0
    end_node()
    assert (free(["patches"]), free(), free()) == (0, 2 * LAYER_BYTES, 0)
    assert torch.equal(patcher.load().step(client.promptly, x), expected)
    assert scaling.calls == 4


@pytest.mark.parametrize("cause", ["no room for 1", "OddPatcher", "a faster way", "Odd, which"])
def test_what_is_declined_runs_on_the_interface_and_says_why_once(card, x, monkeypatch, cause):
    aimdo.configure(vram_limit=None)
    model = build()
    DynamicPatcher(model, card.device).load().step(client.promptly, x)
    patcher = DynamicPatcher(model, card.device, Scaling(2).on([0]))
    expected = resident_result(model, x, patcher.patches)
    if cause == "no room for 1":
        monkeypatch.setattr(managed_model, "SPARE_RAM_BYTES", 1 << 60)
    elif cause == "OddPatcher":
        patcher.__class__ = type(cause, (DynamicPatcher,), {})
    elif cause == "a faster way":
        model._v_block = model[0]._v
    else:
        model[1].weight = nn.Parameter(
            model[1].weight.as_subclass(type("Odd", (torch.Tensor,), {})), False
        )
    for _ in range(2):
        assert torch.equal(patcher.load().step(client.promptly, x), expected)
    assert aimdo.stats().weight_bytes == 0
    assert patcher.patches["0"].calls == 2  # once for the expected result: it has stayed resident
    assert [cause in line for line in warnings_given()] == [True]


def test_moving_patcher_loads_a_large_model_whole_and_gets_its_own_weights_back(card, x):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    plain, originals = copy.deepcopy(model).to(card.device), list(model.parameters())
    plain[2].weight *= 2
    patcher = MovingPatcher(model, card.device, Scaling(2).on([2], ".weight")).load(room=1)
    assert patcher.room > MODEL_BYTES
    assert all(torch.equal(patcher.step(nn.Module.__call__, x), plain(x)) for _ in range(3))
    assert LAYER_BYTES <= hooks._unload_part(None, patcher, None, LAYER_BYTES) < MODEL_BYTES
    assert torch.equal(model(x), plain(x))
    patcher.unload()
    assert all(now is then for now, then in zip(model.parameters(), originals, strict=True))
    assert aimdo.stats().weight_bytes == 0


def test_model_may_go_from_one_kind_of_patcher_to_the_other(card, x):
    model = build()
    expected = DynamicPatcher(model, card.device).load().step(client.promptly, x)
    patcher = MovingPatcher(model, card.device).load(room=1)
    assert aimdo.stats().weight_bytes == MODEL_BYTES
    assert torch.equal(resident_result(model, x), expected)
    patcher.unload()


def test_moving_patcher_keeps_a_model_that_fits(card):
    patcher = MovingPatcher(build(), card.device).load(room=2 * MODEL_BYTES)
    assert (patcher.room, aimdo.stats().weight_bytes) == (2 * MODEL_BYTES, 0)


def test_unfamiliar_comfyui_is_left_alone_with_one_line(monkeypatch):
    module = types.ModuleType("comfy.model_patcher")
    module.ModelPatcherDynamic = kind = type("ModelPatcherDynamic", (), {"load": end_node})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    hooks.install(compress=False)
    assert kind.load is end_node
    assert [_comfy.LOAD_DYNAMIC in line for line in warnings_given()] == [True]
