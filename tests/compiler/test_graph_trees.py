"""What the compiler's manager of graphs is shown, with a manager that the simulator can run."""

import pytest
import torch

import aimdo
from aimdo_core.compiler.graph_trees import graphify
from support.graphs import Manager, Reader

pytestmark = pytest.mark.no_fake_driver


@pytest.fixture
def compiled(card):
    aimdo.configure(vram_limit=10 * card.unit)
    model, manager = aimdo.offload(Reader(card)), Manager(card)

    def code(inputs):
        model()
        return [3, inputs[2][8:].view(-1, 8).T]

    call = graphify(manager, code)
    yield model, manager, lambda: call([5, *model.weights])
    aimdo.restore(model)


def test_one_capture_serves_and_views_of_weights_come_out(compiled):
    model, manager, run = compiled
    assert all(model.shows_its_weights(run) for _ in range(4))
    assert len(manager.graphs) == 1
    number, view = run()
    assert number == 3
    assert torch.equal(view.clone(), model.weights[1][8:].view(-1, 8).T.clone())


def test_graph_that_is_out_of_date_is_replaced_in_silence(compiled, caplog):
    model, manager, run = compiled
    assert all(model.shows_its_weights(run) for _ in range(3))
    for weight in model.weights:
        weight.add_(1)
    assert all(model.shows_its_weights(run) for _ in range(3))
    assert len(manager.graphs) == 2
    assert "CUDA graph" not in caplog.text


def test_code_that_cannot_be_captured_runs_without_and_says_so(compiled, caplog):
    model, manager, run = compiled
    aimdo.configure(pinned_limit=0)
    assert all(model.shows_its_weights(run) for _ in range(8))
    assert not manager.graphs
    assert caplog.text.count("without their CUDA graph") == 1
