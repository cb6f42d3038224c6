"""torch picks the kernels that it would pick for a plain weight."""

import pytest
import torch
from torch import linalg, nn

from support.models import MODES, plain_and_offloaded, stack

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
    pair = plain_and_offloaded(stack(1, 64 << 10), card)
    with mode():
        results = [USES[use](each[0].weight) for each in pair]
    assert torch.equal(*results)
    if mode is torch.enable_grad:
        grads = (torch.autograd.grad(r.sum(), m[0].weight)[0] for r, m in zip(results, pair))  # noqa: B905
        assert torch.equal(*grads)


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU])
def test_rnn_gradients_under_autocast(card, kind, cudnn):
    pair = plain_and_offloaded(kind(256, 256, 2), card)
    x = torch.randn(5, 2, 256, device=card.device)
    with torch.backends.cudnn.flags(enabled=cudnn, deterministic=True):
        for each in pair:
            with torch.autocast(card.device.type, torch.bfloat16):
                output = each(x)[0]
            output.float().sum().backward()
    for expected, got in zip(pair[0].parameters(), pair[1].parameters(), strict=True):
        assert torch.equal(got.grad, expected.grad)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_optimiser_takes_the_same_path_one_weight_at_a_time(card, kind, options):
    pair = plain_and_offloaded(stack(6).bfloat16(), card, "2MiB")
    x = torch.randn(4, 512, device=card.device).bfloat16()
    for each in pair:
        optimiser = kind(each.parameters(), lr=0.01, weight_decay=0.1, **options)
        for _ in range(2):
            each(x).square().mean().backward()
            optimiser.step()
    assert all(map(torch.equal, pair[0].parameters(), pair[1].parameters()))
    norms = (torch._foreach_norm(list(each.parameters())) for each in pair)
    assert all(map(torch.equal, *norms))
