"""Whole workflows, through the HTTP API of a real ComfyUI.

Each runs on the engine with little VRAM, and on ComfyUI's own loaders with room for everything.
"""

import hashlib
import os
import shutil
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from support.models import run_python

from . import rig
from .rig import LIMIT, STEPS, Workflow, free_memory

pytestmark = [pytest.mark.comfyui, pytest.mark.no_fake_driver]


def hashes(folder):
    files = sorted(path for path in (folder / "models").rglob("*") if path.is_file())
    return [hashlib.sha256(path.read_bytes()).digest() for path in files]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    rig.write_models(folder)
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with rig.start(folder, []) as ours, rig.start(folder, ["--no-engine"], limit=None) as theirs:
        theirs.run(out=("WriteModels", {"turn": 0}))
        before = hashes(folder)
        yield ours, theirs
    assert hashes(folder) == before
    assert "runs ComfyUI's models on its engine" in ours.log
    assert "on its engine" not in theirs.log


class Pair(NamedTuple):
    ours: object
    theirs: object

    def run(self, workflow):
        graph = workflow.graph()
        ours, theirs = (server.run(**graph) for server in self)
        assert ours["digest"] == theirs["digest"]
        assert (ours["leases"], theirs["models"]) == (0, {})
        assert ours["vram"] <= LIMIT
        return ours


@pytest.fixture
def pair(servers):
    for server in servers:
        free_memory(server)
    return Pair(*servers)


def assert_takes_no_ram(result, *, older, quantised=False):
    """But for ComfyUI's own: the older patcher's loader reads unquantised weights into RAM. On the
    simulator, its move to the host copies the others too."""
    flux = result["models"]["Flux"]
    assert flux["copied"] == 0
    assert flux["in_ram"] == 0 or (older and (rig.ON_SIMULATOR or not quantised))


def test_text_encoder_model_and_vae_stream_from_their_files(pair):
    first, again = (pair.run(Workflow("a").decode()) for _ in range(2))
    assert first["digest"] == again["digest"]
    assert first["models"].keys() == {"SD1ClipModel", "Flux", "AutoencodingEngine"}
    flux, text = first["models"]["Flux"], first["models"]["SD1ClipModel"]
    assert min(flux["bytes"], text["bytes"]) > LIMIT
    assert (flux["in_ram"], text["in_ram"]) == (0, 0)
    assert text["uploaded"] < text["bytes"]  # of its table, only rows


def test_loras_are_stacked_changed_and_removed_and_take_no_ram(pair):
    workflows = [
        Workflow("a"),
        Workflow("a").lora("one"),
        Workflow("a").lora("one"),
        Workflow("a").lora("one", 0.5),
        Workflow("a").lora("one", 0.5).lora("two"),
        Workflow("a"),
    ]
    results = [pair.run(workflow) for workflow in workflows]
    digests = [result["digest"] for result in results]
    assert [digests.index(digest) for digest in digests] == [0, 1, 1, 3, 4, 0]
    counts = [b["patchings"] - a["patchings"] for a, b in pairwise(results)]
    assert counts[1] < 9 * STEPS  # those that are resident are not patched again
    assert counts[4] == 0
    assert not any(result["models"]["Flux"]["in_ram"] for result in results)


def test_models_in_turn_are_unrounded_only_in_their_first_job(pair):
    """Each evicts the other, and the GGUF model has ComfyUI ask for all their memory."""
    workflow = Workflow("fp8", "fp8_e4m3fn").lora("two").then("b", "one").then("q8.gguf", "one")
    first, second, third = (pair.run(workflow)["digest"] for _ in range(3))
    assert first != second == third


@pytest.mark.parametrize("older", [False, True])
def test_each_kind_of_adapter(pair, older):
    plain, workflow = pair.run(Workflow("a")), Workflow("fp8", "fp8_e4m3fn").lora("kinds")
    workflow = workflow.through("Static", turn=0) if older else workflow
    for _ in range(2):
        result = pair.run(workflow)
    assert result["patchings"] >= plain["patchings"] + 7
    assert_takes_no_ram(result, older=older)
    assert not any(trouble in pair.ours.log for trouble in ("ERROR lo", "lora key not loaded"))


def test_diffusion_model_that_names_its_blocks(pair):
    result = pair.run(Workflow("a").lora("one").through("NameBlocks", turn=0))
    assert result["models"]["Flux"]["uploaded"] > LIMIT
    assert "a faster way" not in pair.ours.log


def test_load_of_a_gguf_model_uploads_nothing(pair):
    for workflow in (Workflow("q8.gguf"), Workflow("q8.gguf").lora("one")):
        load = ("Load", {"model": workflow.model, "turn": next(rig.turns)})
        assert pair.ours.run(**workflow.nodes, out=load) == 0


def test_text_encoders_lora_gives_comfyuis_bits_at_its_first_use_and_its_second(pair):
    plain = pair.run(Workflow("a"))
    adapted = [pair.run(Workflow("a", text=text).text_lora()) for text in ("a cat", "a dog")]
    assert plain["digest"] != adapted[0]["digest"]
    assert adapted[1]["models"]["SD1ClipModel"]["in_ram"] == 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp8", "fp8_e4m3fn"),
        ("fp8", "fp8_e4m3fn_fast"),
        ("scaled", "default"),
        ("int8", "default"),
        ("q8.gguf", "default"),
        ("fp32", "default"),
        ("a", "fp8_e5m2"),
    ],
)
def test_each_format_streams_with_a_lora_and_without(pair, name, dtype):
    plain = pair.run(Workflow(name, dtype))
    adapted = [pair.run(Workflow(name, dtype).lora("two", each)) for each in (1, 1, 0.5)]
    assert pair.run(Workflow(name, dtype))["digest"] == plain["digest"] != adapted[1]["digest"]
    flux = plain["models"]["Flux"]
    assert flux["bytes"] > LIMIT / 2
    assert flux["in_ram"] == 0
    assert_takes_no_ram(adapted[1], older=name.endswith(".gguf"), quantised=True)


@pytest.mark.parametrize("older", [False, True])
def test_lora_keeps_only_the_new_scales_of_blocks_in_ram(pair, older):
    for strength in (1, 1, 0.5):
        workflow = Workflow("nvfp4").lora("wide", strength)
        flux = pair.run(workflow.through("Static", turn=0) if older else workflow)["models"]["Flux"]
    assert older or 0 < flux["in_ram"] < flux["bytes"] / 8


def test_controlnet_shares_the_card_with_its_model(pair):
    plain, guided = pair.run(Workflow("a")), pair.run(Workflow("a").controlnet())
    assert plain["digest"] != guided["digest"]
    assert guided["models"]["ControlNetFlux"]["uploaded"] > 0


@pytest.mark.parametrize(("name", "other"), [("a", "b"), ("scaled", "b")])
@pytest.mark.parametrize("older", [False, True])
def test_merge_of_two_models(pair, name, other, older):
    plain, workflow = pair.run(Workflow(name)), Workflow(name).merge(other)
    workflow = workflow.through("Static", turn=0) if older else workflow
    for _ in range(2):
        merged = pair.run(workflow)
    assert merged["digest"] != plain["digest"]
    assert_takes_no_ram(merged, older=older, quantised=name == "scaled")


@pytest.mark.parametrize("name", ["a", "fp8", "scaled", "int8"])
def test_older_patcher_streams_a_model_that_does_not_fit(pair, name):
    model = (name, "fp8_e4m3fn" if name == "fp8" else "default")
    for workflow in (Workflow(*model), Workflow(*model).lora("two"), Workflow(*model)):
        flux = pair.run(workflow.through("Static", turn=0))["models"]["Flux"]
        assert flux["uploaded"] >= flux["bytes"] > LIMIT / 2


@pytest.mark.parametrize("older", [False, True])
def test_saved_model_has_its_lora_once(pair, folder, older):
    workflow = Workflow("a").lora("two")
    pair.run(workflow.through("Static", turn=0) if older else workflow)
    for at, server in enumerate(pair):
        save = {"model": workflow.model, "filename_prefix": f"saved{older}{at}"}
        look = ("Digest", {"turn": next(rig.turns)})
        server.run(**workflow.nodes, save=("ModelSave", save), out=look)
    ours, theirs = map(load_file, sorted(folder.glob(f"output/saved{older}*")))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_hooked_lora_is_applied_and_taken_off(pair):
    plain = pair.run(Workflow("a"))
    hooked = [pair.run(Workflow("a").hook("one")) for _ in range(2)]
    assert plain["digest"] != hooked[0]["digest"] == hooked[1]["digest"]
    assert hooked[1]["models"]["Flux"]["uploaded"] > LIMIT
    assert pair.run(Workflow("a"))["digest"] == plain["digest"]


@pytest.mark.timeout(900)
def test_compile_node_streams(pair):
    workflow = Workflow("a").lora("one").through("TorchCompileModel", backend="inductor")
    flux = pair.run(workflow)["models"]["Flux"]
    assert flux["uploaded"] > (STEPS - 1) * (flux["bytes"] - LIMIT)


def test_next_model_has_the_memory_in_its_first_step_and_keeps_it(pair):
    for name in "abab":
        workflow = Workflow(name)
        workflow.steps = 1
        before = pair.run(workflow)["models"]["Flux"]
        assert before["resident"] > LIMIT / 2
    after = pair.run(workflow)["models"]["Flux"]
    assert after["uploaded"] - before["uploaded"] < after["bytes"] - LIMIT / 4


@pytest.mark.parametrize("name", ["a", "q8.gguf"])
def test_queue_goes_on_after_an_interrupt_and_after_freeing_memory(pair, name):
    expected = pair.run(Workflow(name).lora("one"))["digest"]
    pair.run(Workflow("b"))
    server, stalls = pair.ours, pair.ours.log.count("stalled")
    job = server.queue(**Workflow(name).lora("one", 0.5).through("Stall", turn=0).graph())
    server.wait_for(lambda: server.log.count("stalled") > stalls)
    server.ask("interrupt", {})
    assert server.outcome(job)["status"]["messages"][-1][0] == "execution_interrupted"
    assert pair.run(Workflow(name).lora("one"))["digest"] == expected

    freed = free_memory(server, unload_models=True)
    assert freed["vram"] == 0
    assert not any(model["bytes"] for model in freed["models"].values())
    assert pair.run(Workflow(name).lora("one"))["digest"] == expected


def test_patcher_of_an_add_on_is_left_to_comfyui_with_one_line(pair):
    expected = pair.run(Workflow("a"))["digest"]
    for _ in range(2):
        result = pair.run(Workflow("a").through("Foreign", turn=0))
        assert not result["models"].get("Flux", {}).get("bytes")
    assert pair.ours.log.count("because it has an add-on's patcher, OddPatcher") == 1
    back = pair.run(Workflow("a"))
    assert back["digest"] == result["digest"] == expected
    assert back["models"]["Flux"]["resident"] > 0


def test_report_is_served(pair):
    pair.run(Workflow("a"))
    assert "double_blocks.0.img_attn.qkv.weight" in pair.ours.ask("aimdo")
    assert pair.theirs.ask("aimdo").startswith("<!doctype html>")


def test_packing_gives_the_same_latents(pair, folder):
    with rig.start(folder, ["--compress"]) as packing:
        for workflow in (Workflow("a"), Workflow("a").lora("two")):
            flux = Pair(packing, pair.theirs).run(workflow)["models"]["Flux"]
            assert flux["stored"] < 0.8 * flux["bytes"]


def test_folder_in_custom_nodes_takes_over_from_comfy_aimdo(pair, folder, tmp_path):
    shutil.copytree(folder / "custom_nodes", tmp_path / "custom_nodes")
    os.symlink(folder / "models", tmp_path / "models")  # noqa: PTH211
    added = run_python("-m", "aimdo_comfyui", "--add-to", tmp_path / "custom_nodes")
    assert added.returncode == 0, added.stderr
    with rig.start(tmp_path, None, "--disable-pinned-memory") as server:
        result = Pair(server, pair.theirs).run(Workflow("a"))
    assert result["page_locked"] == 0 < result["models"]["Flux"]["resident"]
    assert "is active in place of comfy-aimdo" in server.log
