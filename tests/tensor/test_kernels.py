"""torch picks the kernels that it would pick for a plain weight."""

import pytest
import torch
from torch import linalg, nn

from support.models import MODES, stack, twins

USES = {
    "svdvals": linalg.svdvals,
    "spectral_norm": lambda w: linalg.matrix_norm(w, 2),
    "nuclear_norm": lambda w: linalg.norm(w, "nuc"),
    "cond": linalg.cond,
    "eigvals": lambda w: linalg.eigvals(w[:64, :64]).real,
    "prod": lambda w: w[:3].prod(0) + w[5, :4].prod(),
    "eigvalsh": linalg.eigvalsh,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", USES)
def test_operator_that_asks_whether_a_tensor_is_a_subclass(card, use, mode):
    pair = twins(stack(1, 64 << 10), card)
    with mode():
        results = [USES[use](each[0].weight) for each in pair]
    assert torch.equal(*results)
    if mode is torch.enable_grad:
        grads = (torch.autograd.grad(r.sum(), m[0].weight)[0] for r, m in zip(results, pair))  # noqa: B905
        assert torch.equal(*grads)


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU])
def test_rnn_gradients_under_autocast(card, kind, cudnn):
    pair = twins(kind(256, 256, 2), card)
    x = torch.randn(5, 2, 256, device=card.device)
    with torch.backends.cudnn.flags(enabled=cudnn, deterministic=True):
        for each in pair:
            with torch.autocast(card.device.type, torch.bfloat16):
                output = each(x)[0]
            output.float().sum().backward()
    for expected, got in zip(pair[0].parameters(), pair[1].parameters(), strict=True):
        assert torch.equal(got.grad, expected.grad)
