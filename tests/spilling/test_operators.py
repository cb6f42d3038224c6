"""Operators that pass through the spiller give the same outputs, inputs, aliases and gradients.

Run as a script, it goes through all of torch's own test database, which takes two minutes.
tensor/test_every_operator.py takes a sample, since it has paid for the import.
"""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from aimdo_core.spilling import operation
from aimdo_core.torch_compat.plain_tensors import bytes_of, view_like
from support.spilling import put_in_ram, watched

pytestmark = pytest.mark.spills

SAMPLES = 3
MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "gradients": lambda device: torch.enable_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
}


def always_copy(operation, tracked):
    """However little of it is read."""
    return is_wanted(operation, tracked) or (
        not operation._kind.writes and operation._may_substitute()
    )


is_wanted = operation.Operation._is_wanted_in_vram


def is_dense(tensor):
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def outcome(card, function, arguments, mode, in_ram):
    operands = []

    def place(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if not is_dense(tensor):
            return tensor.detach().to(card.device, copy=True)
        values = bytes_of(tensor.untyped_storage()).to(card.device, copy=True)
        placed = view_like(tensor, put_in_ram(card, values) if in_ram else values).detach()
        operands.append(placed.requires_grad_(tensor.requires_grad))
        return placed

    args, kwargs = tree_map(place, arguments)
    torch.default_generator.manual_seed(0)
    if card.device.type != "cpu":
        torch.cuda.manual_seed(0)
    with MODES[mode](card.device):
        results = tree_leaves(function(*args, **kwargs))
    outputs = [each for each in results if isinstance(each, torch.Tensor)]
    dense = list(filter(is_dense, outputs))
    aliases = [torch._C._is_alias_of(each, other) for each in dense for other in operands]
    looks = [(each.stride(), each.requires_grad, each.is_inference()) for each in dense]
    numbers = [repr(each) for each in results if isinstance(each, (int, float, complex))]
    losses = [
        (each * torch.rand_like(each)).sum()
        for each in dense
        if mode in ("gradients", "autocast") and each.requires_grad and each.is_floating_point()
    ]
    wanted = [each for each in operands if each.requires_grad]
    gradients = torch.autograd.grad(losses, wanted, materialize_grads=True) if losses else ()
    tensors = [each.detach().clone() for each in (*outputs, *operands, *gradients)]
    return tensors, (aliases, looks, numbers)


def compare(card, function, arguments, mode, expected):
    for in_ram in (False, True):
        got = watched(card, lambda: outcome(card, function, arguments, mode, in_ram))  # noqa: B023
        torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0, equal_nan=True)
        assert got[1] == expected[1]


def stepped(kind, **options):
    def step(*parameters):
        optimiser = kind(parameters, lr=0.1, **options)
        for _ in range(2):
            for each in parameters:
                each.grad = each.detach().sin()
            optimiser.step()

    return step


def written_through_sparse(x):
    indices = torch.arange(8, device=x.device)[None]
    torch.sparse_coo_tensor(indices, x.detach()[0])._values().zero_()


def with_numbers(x):
    whole = x.detach().mul(9).to(torch.int8)
    sums = (
        x + 0.1,
        2 - x,
        x.half() * 1e-3,
        x / 3,
        x % 0.3,
        2**x,
        whole + 1,
        whole // 0.3,
        whole * 0.5,
    )
    return (*sums, whole & 3, whole << 1, x.where(x > 0, 0.1), x.new_zeros(2).copy_(3), x * 1j)


def assigned(x):
    x, rows = x.clone(), torch.tensor([1, 3], device=x.device)
    x[:, rows], x[rows, None], x[x > 1] = 0.1, 2, 3
    return x, x[..., rows], x[rows, :, None], x[True]


def nested(x, layout):
    rows = torch.nested.as_nested_tensor([x[:3], x[3:]], layout=layout)
    return functional.linear(rows * 2, x).relu().unbind()


CASES = {
    "numbers": with_numbers,
    "indices": assigned,
    "out": lambda x: torch.mm(x.detach(), x.detach(), out=x.new_empty(0)),
    "batch_norm": lambda x: functional.batch_norm(x[2:], *x.detach()[:2], training=True),
    "instance_norm": lambda x: functional.instance_norm(x[2:].t()[None], *x.detach()[:2]),
    "is_set_to": lambda x: x.is_set_to(nn.Parameter(x)),
    "data": lambda x: setattr(x, "data", x[1:].detach()) or x * 2,
    "sparse": lambda x: (x.relu().to_sparse() * 2).to_dense() @ x,
    "sparse alias": written_through_sparse,
    "nested": lambda x: nested(x, torch.strided),
    "jagged": lambda x: nested(x, torch.jagged),
    "checkpoint": lambda x: checkpoint(lambda x: functional.dropout(x @ x), x, use_reentrant=False),
    "generator": lambda x: torch.normal(
        x.detach(), 1, generator=torch.Generator(x.device).manual_seed(1)
    ),
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage(), 0, (4, 4)) * 2,
    "complex": lambda x: (torch.view_as_complex(x.view(8, 4, 2)).conj() * 2j).imag,
    "dual": lambda x: torch.func.jvp(torch.sin, (x.detach(),), (x.detach(),)),
    "reentrant": lambda x: checkpoint(torch.mm, x, x, use_reentrant=True).detach(),
    "foreach": stepped(torch.optim.AdamW, foreach=True),
    "fused": stepped(torch.optim.AdamW, fused=True),
}
if hasattr(torch.Tensor, "refine_names"):
    CASES["names"] = lambda x: x.detach().refine_names("a", "b").exp().sum("a").rename(None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_unusual_call(card, monkeypatch, request, name):
    if name == "names":
        reason = "torch hands no named tensor to a kernel in Python"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=RuntimeError, strict=True))
    monkeypatch.setattr(operation.Operation, "_is_wanted_in_vram", always_copy)
    arguments = ((torch.randn(8, 8, requires_grad=True),), {})
    for mode in MODES:
        compare(card, CASES[name], arguments, mode, outcome(card, CASES[name], arguments, mode, 0))


def variants_of(operator, sample):
    """Each with its keywords."""
    yield operator, sample.kwargs
    if operator.inplace_variant:
        yield operator.inplace_variant, sample.kwargs
    if operator.supports_out:
        yield operator, sample.kwargs | {"out": torch.empty(0)}


def compare_all(stride=1):
    from torch.testing._internal import common_methods_invocations as database

    from support.cards import open_card

    operation.Operation._is_wanted_in_vram = always_copy
    operators = [
        each for name in dir(database) if name.endswith("op_db") for each in vars(database)[name]
    ]
    card, compared, unlike = open_card(), 0, {}
    for operator in operators[::stride]:
        if torch.float32 not in operator.supported_dtypes("cpu") or "empty" in operator.name:
            continue
        samples = list(operator.sample_inputs("cpu", torch.float32, operator.supports_autograd))
        # With this driver, torch's own result changes from call to call.
        samples = [each for each in samples if each.kwargs.get("driver") != "gelsy"]
        for sample in samples[:: max(1, len(samples) // SAMPLES)][: SAMPLES + 1]:
            for function, kwargs in variants_of(operator, sample):
                arguments = ((sample.input, *sample.args), kwargs)
                for mode in MODES if kwargs is sample.kwargs else ["no_grad"]:
                    try:
                        expected = outcome(card, function, arguments, mode, False)
                    except Exception:  # torch's own refusal
                        continue
                    compared += 1
                    try:
                        compare(card, function, arguments, mode, expected)
                    except Exception as error:
                        unlike[operator.name] = f"{mode}: {error!r:.200}"
    assert not unlike, "\n".join(map(str, unlike.items()))
    assert compared > 100, compared
    print(compared, "calls agree")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    compare_all()
