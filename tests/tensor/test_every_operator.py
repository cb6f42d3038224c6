"""Every operator in torch's own test database gives the same outputs, inputs and gradients."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from aimdo_core.engine.model import Model
from aimdo_core.sources.ram import Ram
from aimdo_core.tensor.offloaded import is_dense, wrap
from aimdo_core.torch_compat.plain_tensors import bytes_of, view_like
from aimdo_core.weights.weight import Weight
from spilling import test_operators
from support.models import run_python

SAMPLES = 4


def outcome(operator, sample, device, model, with_gradients):
    """With a model, every dense operand is offloaded to it, however small."""
    operands = []

    def place(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if not (is_dense(tensor) and tensor.is_floating_point() and tensor.dim()):
            return tensor.detach().clone()
        host = bytes_of(tensor.untyped_storage()).to("cpu", copy=True)
        if model:
            placed = wrap(Weight(model, "operand", Ram(host)), tensor)
        else:
            placed = view_like(tensor, host.to(device)).detach()
        operands.append(placed.requires_grad_(tensor.requires_grad))
        return placed

    first, args, kwargs = tree_map(place, (sample.input, sample.args, sample.kwargs))
    torch.default_generator.manual_seed(0)
    with torch.set_grad_enabled(with_gradients):
        results = tree_leaves(operator(first, *args, **kwargs))
    outputs, gradients = [each for each in results if isinstance(each, torch.Tensor)], []
    losses = [
        (each * torch.rand(each.shape)).sum()
        for each in outputs
        if with_gradients and each.requires_grad and each.is_floating_point()
        if each.layout == torch.strided
    ]
    if losses:
        wanted = [each for each in operands if each.requires_grad]
        gradients = torch.autograd.grad(losses, wanted, materialize_grads=True)
    return [each.detach().clone() for each in (*outputs, *operands, *gradients)]


def compare_all():
    from torch.testing._internal.common_methods_invocations import op_db

    from support.cards import open_card

    card, compared, unlike = open_card(), 0, set()
    for operator in op_db:
        if torch.float32 not in operator.supported_dtypes("cpu") or "empty" in operator.name:
            continue
        samples = list(operator.sample_inputs("cpu", torch.float32, operator.supports_autograd))
        # With this driver, torch's own result changes from call to call.
        samples = [each for each in samples if each.kwargs.get("driver") != "gelsy"]
        for sample in samples[:: max(1, len(samples) // SAMPLES)][: SAMPLES + 1]:
            for with_gradients in (False, True):
                try:
                    expected = outcome(operator, sample, card.device, None, with_gradients)
                except Exception:  # torch's own refusal
                    continue
                got = outcome(operator, sample, card.device, Model(card.context), with_gradients)
                compared += 1
                try:
                    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
                except AssertionError:
                    unlike.add(operator.name)
    assert not unlike, unlike
    assert compared > 4000, compared
    if card.can_be_crowded:
        test_operators.compare_all(stride=40)


@pytest.mark.tooling
@pytest.mark.slow
def test_every_operator():
    """In a process of its own, since importing the database changes torch's global flags."""
    result = run_python(__file__)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    compare_all()
