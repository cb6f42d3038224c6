"""ComfyUI's models on the engine, used in every way that its layers and add-ons use them."""

import copy
import ctypes
import gc
import logging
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
from aimdo_comfyui._engine import hooks, managed_model, other_loaders
from aimdo_core.base.errors import warnings_given
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from . import client
from .client import LAYER_BYTES, WIDTH, DynamicPatcher, MovingPatcher

LAYERS = 24
MODEL_BYTES = LAYERS * LAYER_BYTES
USES = [client.promptly, client.never_unpinning, client.in_blocks, client.all_at_once]


@pytest.fixture(autouse=True)
def small_card(machine):
    aimdo.configure(vram_limit=2 * MODEL_BYTES // 3)
    with torch.no_grad():
        yield
    end_node()


@pytest.fixture
def x(card):
    return torch.randn(4, WIDTH).to(card.device)


def build():
    return nn.Sequential(*(client.Layer() for _ in range(LAYERS)))


def segments_of(model):
    return managed_model.managed_models[model].proxies.model.segments.in_order()


def end_node():
    model_vbar.vbars_reset_watermark_limits()


def resident_result(model, x, patches=()):
    for name, layer in model.named_children():
        weight, bias = (each.to(x.device, copy=True) for each in (layer.weight, layer.bias))
        x = client.apply(x, (client.patched(weight, dict(patches).get(name, torch.clone)), bias))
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
def test_any_use_after_any_other_streams(card, x, first, second):
    model, scaling = build(), Scaling(1.5)
    patches = scaling.on(range(0, LAYERS, 2))
    expected, scaling.calls = resident_result(model, x, patches), 0
    patcher = DynamicPatcher(model, card.device, patches).load()
    for use in (first, first, first, second, second, first):
        assert torch.equal(patcher.step(use, x), expected)
        assert card.context.transfers().lease_count == 0
    assert len(patches) <= scaling.calls < 6 * len(patches)  # not those that have stayed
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


def build_in(path):
    model = build()
    contents = ctypes.string_at(model[0].weight.data_ptr(), LAYER_BYTES) * LAYERS
    path.write_bytes(contents)
    mapping = ModelMMAP(path)
    for at, layer in enumerate(model):
        values = host_bytes_at(mapping.get() + at * LAYER_BYTES, LAYER_BYTES, mapping)
        layer.weight = nn.Parameter(values.view(torch.float32).view(WIDTH, WIDTH), False)
    return model


def test_weights_stay_in_the_file_and_patches_come_and_go(card, x, tmp_path):
    path = tmp_path / "weights"
    model, contents = build_in(path), path.read_bytes()
    for patches in ({}, Scaling(2).on([1, 2]), Scaling(3).on([2]), {}):
        patcher = DynamicPatcher(model, card.device, patches).load()
        for _ in range(3):
            assert torch.equal(patcher.step(client.promptly, x), resident_result(model, x, patches))
        assert not any(each.source.takes_ram for each in segments_of(model))
    assert path.read_bytes() == contents


def test_new_strength_keeps_the_weights_and_their_page_locks(card, x, tmp_path):
    model, seen = build_in(tmp_path / "weights"), []
    for factor in (1.5, 2, 0.5):
        patches = Scaling(factor).on(range(LAYERS))
        patcher = DynamicPatcher(model, card.device, patches).load()
        seen.append((segments_of(model), aimdo.stats().pinned_host_bytes))
        for _ in range(4):
            assert torch.equal(patcher.step(client.promptly, x), resident_result(model, x, patches))
    assert set(seen[0][0]) == set(seen[2][0])
    assert seen[2][1] > MODEL_BYTES // 3


def test_patched_weights_stay_and_the_others_stream(card, x):
    model, scaling = build(), Scaling(2)
    patcher = DynamicPatcher(model, card.device, scaling.on(range(0, LAYERS, 3))).load()
    for _ in range(3):
        scaling.calls = 0
        patcher.step(client.promptly, x)
    assert scaling.calls == 0


@pytest.mark.parametrize("is_only_logged", [False, True])
def test_patch_that_fails_halfway_is_not_kept(card, x, is_only_logged):
    def failing(weight):
        try:
            weight.zero_()
            raise torch.OutOfMemoryError
        except RuntimeError:
            if not is_only_logged:
                raise
            logging.getLogger().exception("as ComfyUI's adapters do")
        return weight

    model = build()
    patcher = DynamicPatcher(model, card.device, {"3": failing}).load()
    with pytest.raises(torch.OutOfMemoryError):
        patcher.step(client.promptly, x)
    end_node()
    patcher = DynamicPatcher(model, card.device, Scaling(2).on([3]))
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


def test_diffusion_model_that_names_its_blocks_runs_on_the_engine(card, x):
    model = build()
    model.diffusion_model, model[0]._v_block = None, object()
    patcher = DynamicPatcher(model, card.device).load()
    assert torch.equal(patcher.step(client.promptly, x), resident_result(model, x))
    assert aimdo.stats().weight_bytes == MODEL_BYTES
    assert not hasattr(model[0], "_v_block")  # by which ComfyUI would capture it in a graph


def add_product(weight, up, down):
    return weight.addmm_(up, down)


def blend(weight, other):
    return weight.lerp_(other.mul_(2), 0.25)  # an adapter may write to what it is given


def lora(rank=64):
    shapes = ((WIDTH, rank), (rank, WIDTH))
    return {
        str(at): [add_product, *(torch.randn(shape) / 64 for shape in shapes)]
        for at in range(LAYERS)
    }


def on_device(patches, device):
    def moved(patch):
        return lambda weight: patch[0](weight, *(each.to(device, copy=True) for each in patch[1:]))

    return {key: moved(patch) for key, patch in patches.items()}


def narrow_model(stored):
    model = build()
    for layer in model:
        layer.weight, layer.dtype = nn.Parameter(layer.weight.to(stored), False), torch.bfloat16
    return model


def first_and_later(model, patches, card, x):
    """On ComfyUI's own loader, with room for everything."""
    aimdo.configure(vram_limit=None)
    patcher = DynamicPatcher(copy.deepcopy(model), card.device, on_device(patches, card.device))
    patcher._load()
    return [client.promptly(patcher.model, x) for _ in range(2)]


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("use", [client.promptly, client.in_blocks])
def test_only_the_first_use_is_unrounded_whatever_is_evicted(card, x, stored, use):
    model, patches = narrow_model(stored), lora()
    first, later = first_and_later(model, patches, card, x)
    aimdo.configure(vram_limit=MODEL_BYTES // 2)
    patcher = DynamicPatcher(model, card.device, patches)
    other, loaded = DynamicPatcher(build(), card.device), types.SimpleNamespace(model=patcher)
    assert not torch.equal(first, later)
    assert torch.equal(patcher.load().step(use, x), first)
    for disturb in (
        end_node,
        lambda: aimdo.configure(ram_limit=0),
        lambda: other.load().step(use, x),
        lambda: model.vbar.free_memory(2 * card.context.total_bytes),
        lambda: hooks._unload(lambda *arguments: model.vbar.free_memory(1e32), loaded, 1 << 40),
    ):
        end_node()
        disturb()
        end_node()
        assert torch.equal(patcher.load().step(use, x), later)
    hooks._unload(lambda *arguments: model.vbar.free_memory(1e32), loaded, 1e30)  # as users ask
    assert torch.equal(patcher.load().step(use, x), first)


def test_merge_streams_its_other_model_and_keeps_results(card, x):
    model = build()
    patches = {name: [blend, layer.weight] for name, layer in build().named_children()}
    expected = resident_result(model, x, on_device(patches, card.device))
    patcher = DynamicPatcher(model, card.device, patches).load()
    for _ in range(6):
        before = aimdo.stats()
        assert torch.equal(patcher.step(client.promptly, x), expected)
    assert before.weight_bytes == 2 * MODEL_BYTES
    assert aimdo.stats().uploaded_bytes - before.uploaded_bytes < 1.25 * MODEL_BYTES


@pytest.mark.parametrize("kind", [DynamicPatcher, MovingPatcher])
def test_later_changes_to_patches_or_settings_do_not_reach_a_derived_weight(card, x, kind):
    def by_setting(weight, factor):
        return weight.mul_(factor + matmul.allow_fp16_accumulation)

    matmul, model, is_whole = torch.backends.cuda.matmul, build(), kind is MovingPatcher
    patches = {str(at): [by_setting, 1.5] for at in range(LAYERS)}
    expected = resident_result(model, x, patches)
    keys = {name + ".weight" * is_whole: patch for name, patch in patches.items()}
    patcher = kind(model, card.device, keys).load(*[1] * is_whole)
    use = resident_result if is_whole else client.promptly
    assert torch.equal(patcher.step(use, x), expected)
    for patch in patches.values():
        patch[1] = 3
    try:
        matmul.allow_fp16_accumulation = True
        assert torch.equal(patcher.step(use, x), expected)
        assert matmul.allow_fp16_accumulation
    finally:
        matmul.allow_fp16_accumulation = False


def test_weight_that_was_first_used_under_autocast_is_always_derived_so(card, x):
    def by_product(weight):
        return weight.copy_(weight @ weight)

    model, patches = build(), dict.fromkeys(map(str, range(LAYERS)), by_product)
    with torch.autocast(card.device.type, torch.bfloat16):
        weights = [by_product(layer.weight.to(card.device, copy=True)) for layer in model]
        patcher = DynamicPatcher(model, card.device, patches).load()
        patcher.step(client.promptly, x)
    for layer, expected in zip(model, weights, strict=True):
        with layer.tensors() as (weight, _):
            assert torch.equal(weight, expected)


def test_add_on_that_moves_its_own_model_gets_one_line(card, monkeypatch, tmp_path):
    def move(module):
        module.weight = nn.Parameter(torch.empty_like(module.weight, device=card.device))

    def load_in(file):
        code = compile("other_loaders._move(move, nn.Linear(64, 64, device='meta'))", file, "exec")
        exec(code, {"other_loaders": other_loaders, "move": move, "nn": nn})
        return [line for line in warnings_given() if "the add-on wrapper moves" in line]

    folders = types.SimpleNamespace(get_folder_paths=lambda kind: [tmp_path / kind])
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    for name in ("comfy.model_patcher", "comfy.model_management"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=name))
    monkeypatch.setattr(other_loaders, "CARD_PER_MODEL", card.context.total_bytes / 30000)
    theirs = tmp_path / "custom_nodes/wrapper/nodes.py"
    files = [tmp_path / "nodes.py"] * 2 + [theirs] * 3
    assert [len(load_in(file)) for file in files] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("cause", ["are written", "OddPatcher", "a faster way", "Odd, which"])
def test_what_is_declined_runs_on_the_interface_and_says_why_once(card, x, cause):
    aimdo.configure(vram_limit=None)
    model = build()
    DynamicPatcher(model, card.device).load().step(client.promptly, x)
    patcher = DynamicPatcher(model, card.device, Scaling(2).on([0]))
    expected = resident_result(model, x, patcher.patches)
    if cause == "are written":
        model.diffusion_model, model.comfy_writable, model._v_block = None, True, model[0]._v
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
