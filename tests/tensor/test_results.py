"""An offloaded weight is valid wherever it is read: results equal the plain model's."""

import copy
import ctypes
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import aimdo
from support.models import MIB, MODES, input_for, plain_and_offloaded, stack, streaming

pytestmark = pytest.mark.usefixtures("weight_form")


class Reader(nn.Module):
    """Uses its weight in the given way, then pushes enough through the ring to overwrite it."""

    def __init__(self, read):
        super().__init__()
        self.read = read
        self.weight = nn.Parameter(torch.randn(512, 512))
        self.flush = stack(6)

    def forward(self, x):
        result = self.read(self.weight, x)
        self.flush(x)
        return result


READS = {
    "itself": lambda w, x: w,
    "slice": lambda w, x: w[3:40:2, 5:],
    "transpose": lambda w, x: x @ w.T,
    "reshape": lambda w, x: w.reshape(-1),
    "reshape_copy": lambda w, x: w.T.reshape(-1),
    "contiguous": lambda w, x: w.T.contiguous(),
    "to_same": lambda w, x: w.to(x.dtype),
    "to_half": lambda w, x: w.half(),
    "to_cpu": lambda w, x: w.cpu(),
    "type_as": lambda w, x: w.type_as(x),
    "dropout_off": lambda w, x: functional.dropout(w, training=False),
    "einsum_view": lambda w, x: torch.einsum("ab->ba", w),
    "broadcast": lambda w, x: torch.broadcast_tensors(w, x[0])[0],
    "chunk": lambda w, x: w.chunk(4)[2],
    "bits": lambda w, x: w.detach().view(torch.int16)[1],
    "data": lambda w, x: w.data,
    "index": lambda w, x: w[torch.tensor([5, 1], device=x.device)],
    "cat": lambda w, x: torch.cat([w, x, w]),
    "twice": lambda w, x: w * w,
    "item": lambda w, x: x + w[7, 7].item(),
    "tolist": lambda w, x: x.new_tensor(w[2].tolist()),
    "set": lambda w, x: x.new_empty(0).set_(w.detach()),
    "format": lambda w, x: x + float(f"{w[0, 0]:.3f}"),
    "negated": lambda w, x: torch._neg_view(w) + 0,
    "conjugate": lambda w, x: torch.view_as_complex(w.view(512, 256, 2)).conj() * 2j,
    "conjugate_product": lambda w, x: x.cfloat() @ torch.view_as_complex(w.view(256, 512, 2)).mH,
    "vmap": lambda w, x: torch.vmap(lambda row: w @ row)(x),
    "dlpack": lambda w, x: torch.from_dlpack(w.detach()),
    "strided_input": lambda w, x: functional.linear(x.view(2, 2, 512).transpose(0, 1), w, x[0]),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("read", READS)
def test_any_read(card, read, mode):
    plain, model = plain_and_offloaded(Reader(READS[read]), card, "2MiB")
    x = torch.randn(4, 512, device=card.device)
    with mode():
        for _ in range(2):
            result, expected = model(x), plain(x)
            assert torch.equal(result, expected)
            assert (result.stride(), result.device) == (expected.stride(), expected.device)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnns = nn.ModuleList(kind(256, 256, 2) for _ in range(4))

    def forward(self, x):
        for rnn in self.rnns:
            rnn.flatten_parameters()
            x = rnn(x)[0]
        return x


class Attention(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.MultiheadAttention(512, 4, batch_first=True) for _ in range(3))

    def forward(self, x):
        for layer in self:
            x = layer(x, x, x, need_weights=False)[0]
        return x


class Padded(nn.Module):
    """A padding mask sends the encoder down its path for nested tensors."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4)

    def forward(self, x):
        padding = torch.arange(9, device=x.device) >= torch.tensor([[9], [5]], device=x.device)
        return self.encoder(x, src_key_padding_mask=padding)


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def convolutions():
    layers = [nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect") for _ in range(16)]
    return nn.Sequential(*layers, nn.BatchNorm2d(128), nn.ConvTranspose2d(128, 128, 3))


def wide_bias():
    return nn.Sequential(*stack(8), nn.Linear(512, 16), nn.Linear(16, 32768))


LAYERS = {
    "linear": (stack, (3, 5, 512)),
    "wide_bias": (wide_bias, (3, 512)),
    "fused_encoder": (lambda: encoder(True), (2, 9, 256)),
    "encoder": (lambda: encoder(False), (9, 2, 256)),
    "padded_encoder": (Padded, (2, 9, 256)),
    "attention": (Attention, (2, 9, 512)),
    "convolution": (convolutions, (2, 128, 8, 8)),
    "channels_last": (lambda: convolutions().to(memory_format=torch.channels_last), (2, 128, 8, 8)),
    "lstm": (lambda: Recurrent(nn.LSTM), (5, 2, 256)),
    "gru": (lambda: Recurrent(nn.GRU), (5, 2, 256)),
    "parametrized": (
        lambda: nn.Sequential(*map(nn.utils.parametrizations.weight_norm, stack())),
        (3, 512),
    ),
}


@pytest.mark.parametrize("autocast", [False, True], ids=["exact", "autocast"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layers", LAYERS)
def test_torch_layers(card, layers, mode, autocast):
    build, shape = LAYERS[layers]
    plain, model = plain_and_offloaded(build().eval(), card)
    x = torch.randn(shape, device=card.device)
    autocast = autocast and layers != "lstm"  # not every CPU has it in bfloat16
    autocast = autocast and (layers != "padded_encoder" or x.is_cuda)  # torch's own fails
    with mode(), torch.autocast(card.device.type, torch.bfloat16, enabled=autocast):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).resident_bytes < aimdo.stats(model).weight_bytes


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_rnn_streams_and_gives_the_same_gradients(card, kind):
    plain, model = plain_and_offloaded(kind(256, 256, 3, bidirectional=True), card, "2MiB")
    assert aimdo.stats(model).kept_names == ()
    x = torch.randn(5, 2, 256, device=card.device)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
    with streaming(model):
        for each in (plain, model):
            each(packed)[0].data.sum().backward()
    for expected, got in zip(plain.parameters(), model.parameters(), strict=True):
        assert torch.equal(got.grad, expected.grad)
    assert torch.equal(copy.deepcopy(model)(x)[0], plain(x)[0])
    assert torch.equal(aimdo.restore(model).to(card.device)(x)[0], plain(x)[0])


def test_rnn_with_a_forward_of_its_own_stays_and_is_named(card):
    class Doubled(nn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    plain, model = plain_and_offloaded(Doubled(256, 256), card)
    x = torch.randn(5, 2, 256, device=card.device)
    assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).kept_names == ("weight_ih_l0", "weight_hh_l0")


@torch.no_grad()
def test_buffers_that_are_updated_in_place_keep_every_update(card):
    plain, model = plain_and_offloaded(convolutions().train(), card, "4MiB")
    with streaming(model):
        for _ in range(3):
            x = torch.randn(2, 128, 8, 8, device=card.device)
            assert torch.equal(model(x), plain(x))
    assert all(map(torch.equal, model.buffers(), plain.buffers()))


@torch.no_grad()
def test_autocast_keeps_no_cast_copy_of_a_weight(card):
    casts = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten._to_copy.default and result.shape == (512, 512):
                casts.append(weakref.ref(result))
            return result

    _, model = plain_and_offloaded(Reader(lambda w, x: x @ w), card)
    with torch.autocast(card.device.type, torch.bfloat16), Spy():
        model(torch.randn(4, 512, device=card.device))
        assert [cast() for cast in casts] == [None] * 7
        assert torch.is_autocast_cache_enabled()


class Packed(torch.Tensor):
    """A format that aimdo cannot know, and that does not even tell torch of its inner tensors."""

    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        return func(*(a.codes * a.scale if isinstance(a, cls) else a for a in args), **kwargs or {})


class Fp8Linear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.to(x.dtype), self.bias)


@pytest.mark.parametrize("kind", ["fp8", "subclass"])
@torch.no_grad()
def test_quantised_weights_stream_as_their_bytes(card, kind):
    def build():
        torch.manual_seed(0)
        model = stack(24).to(card.device)
        for layer in model:
            if kind == "fp8":
                layer.__class__, packed = Fp8Linear, layer.weight.to(torch.float8_e4m3fn)
            else:
                packed = Packed((layer.weight * 500).to(torch.int8), layer.bias[:1] / 500)
            layer.weight = nn.Parameter(packed, requires_grad=False)
        return model

    aimdo.configure(vram_limit="4MiB")
    plain, model = build(), aimdo.offload(build())
    x = input_for(model, card)
    with streaming(model):
        assert torch.equal(model(x), plain(x))
    assert type(model[0].weight) is Packed or model[0].weight.dtype == torch.float8_e4m3fn
    assert (aimdo.stats(model).weight_bytes, aimdo.stats(model).kept_bytes) == (6 * MIB, 0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_gives_the_same_gradients_and_weights(card, frozen, checkpointed):
    model = stack(8)
    for layer in model:
        layer.weight.requires_grad_(not frozen)
    pair = plain_and_offloaded(model, card, "4MiB")
    x = input_for(model, card)
    for each in pair:
        optimiser = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.5, foreach=False)
        for _ in range(2):
            optimiser.zero_grad()
            y = checkpoint(each, x, use_reentrant=False) if checkpointed else each(x)
            y.square().mean().backward()
            optimiser.step()
    for expected, got in zip(pair[0].parameters(), model.parameters(), strict=True):
        assert torch.equal(got, expected)
        assert got.grad is expected.grad is None or torch.equal(got.grad, expected.grad)


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def assign_view(layer):
    layer.weight.data = layer.weight.data.T


def replace_parameter(layer):
    layer.weight = nn.Parameter(layer.weight + 1)


WRITES = {
    "in_place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.add_(0.01),
    "view": lambda layer: layer.weight[5:9].zero_(),
    "setitem": lambda layer: layer.weight.__setitem__((3, 4), 5.0),
    "copy": lambda layer: layer.weight.copy_(torch.eye(512)),
    "copy_cast": lambda layer: layer.weight.copy_(torch.eye(512).half()),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight.data),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 3),
    "state_dict": lambda layer: layer.state_dict()["weight"].mul_(2),
    "state_dict_data": lambda layer: layer.state_dict()["weight"].data.mul_(2),
    "load": lambda layer: layer.load_state_dict({"weight": torch.eye(512)}, strict=False),
    "assign_data": assign_data,
    "assign_view": assign_view,
    "replace": replace_parameter,
}


@pytest.mark.parametrize("limit", ["8MiB", None])
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_any_write_is_applied_once_and_kept(card, write, limit):
    plain, model = plain_and_offloaded(stack(10), card, limit)
    x = input_for(model, card)
    for _ in range(2):
        for each in (plain, model):
            each(x)
            each(x)
            for layer in each:
                WRITES[write](layer)
        assert torch.equal(model(x), plain(x))
    aimdo.configure(vram_limit="2MiB")
    assert torch.equal(model(x), plain(x))
    assert torch.equal(aimdo.restore(model).to(card.device)(x), plain(x))


@pytest.mark.parametrize("mode", MODES[:2])
def test_write_inside_forward(card, mode):
    plain, model = plain_and_offloaded(Reader(lambda w, x: x @ w.mul_(0.5)), card, "2MiB")
    x = torch.randn(4, 512, device=card.device)
    with mode():
        for _ in range(3):
            assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_tied_and_overlapping_weights_stay_one(card):
    def build():
        torch.manual_seed(0)
        model = stack(8).to(card.device)
        flat = torch.randn(3 * 512 * 512 + 3, device=card.device) / 23
        model[1].weight = model[0].weight
        model[2].weight = nn.Parameter(flat[: 512 * 512].view(512, 512))
        model[3].weight = nn.Parameter(flat[256 * 512 : 768 * 512].view(512, 512).T)
        model[4].weight = nn.Parameter(flat[1024 * 512 : 1536 * 512].view(512, 512))
        return model

    aimdo.configure(vram_limit="4MiB")
    plain, model = build(), aimdo.offload(build())
    assert model[1].weight is model[0].weight
    assert aimdo.stats(model).weight_bytes == 6.5 * MIB
    x = input_for(model, card)
    for each in (plain, model):
        each[2].weight.mul_(2)
    assert torch.equal(model(x), plain(x))


def test_operation_that_needs_more_than_the_limit_says_so(card, weight_form):
    plain, model = plain_and_offloaded(stack(4), card, "2MiB")
    if (
        weight_form == "packed"
    ):  # unpacked weights are ordinary tensors, which the limit does not count
        assert torch.equal(*(torch.stack([each.weight for each in m]) for m in (plain, model)))
        assert all(layer.weight._weight.packed for layer in model)
        return
    with pytest.raises(aimdo.AimdoError, match=r"'0.weight'.*raise vram_limit"):
        torch.stack([layer.weight for layer in model])
    x = input_for(model, card)
    assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_sparse_tensor_does_not_keep_leased_memory(card):
    def read(w, x):
        indices = torch.arange(512, device=x.device)[None]
        return torch.sparse_coo_tensor(indices, w[3], check_invariants=False)

    plain, model = plain_and_offloaded(Reader(read), card, "2MiB")
    x = torch.randn(4, 512, device=card.device)
    assert torch.equal(model(x).to_dense(), plain(x).to_dense())


def test_plain_tensor_given_a_weight_as_its_data_raises_on_use(card):
    model = aimdo.offload(stack(1))
    other = torch.zeros(512, 512, device=card.device)
    other.data = model[0].weight.data
    with pytest.raises(RuntimeError, match=r"weight\.clone|Could not run"):
        other.sum()


@torch.no_grad()
def test_moving_a_state_dict_to_shared_memory_frees_nothing_of_ours(card):
    plain, model = plain_and_offloaded(stack(), card)
    x = input_for(model, card)
    state = model.share_memory().state_dict()
    model(x)
    for tensor in state.values():
        tensor.share_memory_()
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("when", ["before", "after"])
@torch.no_grad()
def test_program_that_patches_torchs_layers_is_obeyed(card, monkeypatch, when):
    stock = nn.Linear.forward
    doubled = functools.wraps(stock)(lambda self, x: 2 * stock(self, x))
    if when == "before":
        monkeypatch.setattr(nn.Linear, "forward", doubled)
    plain, model = plain_and_offloaded(stack(2), card)
    monkeypatch.setattr(nn.Linear, "forward", doubled)
    x = input_for(model, card)
    assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_embedding_that_renormalises_keeps_its_writes(card):
    pair = plain_and_offloaded(nn.Embedding(512, 512), card)
    for each in pair:
        each.max_norm = 1.0
        each(torch.arange(8, device=card.device))
    assert torch.equal(pair[0].weight, pair[1].weight)


@torch.no_grad()
def test_weight_may_be_transposed_in_place(card):
    plain, model = plain_and_offloaded(stack(2), card)
    x = input_for(plain, card)
    for _ in range(3):
        assert torch.equal(model(x), plain(x))
        assert model[0].weight.t_() is model[0].weight
        plain[0].weight.t_()
    assert torch.equal(model[0].weight, plain[0].weight)


def read_through_pointer(weight, x):
    out = torch.empty(weight.shape, device=x.device)
    if x.is_cuda:
        pointers = map(ctypes.c_uint64, (out.data_ptr(), weight.data_ptr(), out.nbytes, 0))
        assert ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*pointers) == 0
    else:
        ctypes.memmove(out.data_ptr(), weight.data_ptr(), out.nbytes)
    return out


@torch.no_grad()
def test_raw_pointers_are_valid_and_tell_weights_apart(card):
    plain, model = plain_and_offloaded(
        nn.ModuleList(Reader(read_through_pointer) for _ in range(3)), card, "4MiB"
    )
    x = torch.randn(4, 512, device=card.device)
    for ours, theirs in zip(model, plain, strict=True):
        assert torch.equal(ours(x), theirs(x))
    parameters = list(model.parameters())
    assert len({parameter.data_ptr() for parameter in parameters}) == len(parameters)
    aimdo.restore(model)


@torch.no_grad()
def test_foreign_subclass_may_keep_what_it_is_given(card):
    kept = []

    class Keeper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is functional.linear:
                kept.append(args[1])
            return super().__torch_function__(func, types, args, kwargs or {})

    plain, model = plain_and_offloaded(stack(8), card, "2MiB")
    model(input_for(model, card).as_subclass(Keeper))
    assert all(torch.equal(got, layer.weight) for got, layer in zip(kept, plain, strict=True))


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matmul_picks_the_same_kernel_for_a_sliced_input(card, dtype, frozen, mode):
    head = nn.Linear(576, 16384, bias=False).to(dtype).requires_grad_(not frozen)
    plain, model = plain_and_offloaded(head, card, None)
    x = torch.randn(4, 3, 576, device=card.device, dtype=dtype)
    with mode():
        for part in (x[:1, -1:], x[:, 1:], x.transpose(0, 1)):
            assert torch.equal(model(part), plain(part))
            assert torch.equal(functional.linear(part, model.weight), plain(part))


@torch.no_grad()
def test_weight_at_an_odd_address_gives_the_same_bits(card):
    def build():
        torch.manual_seed(0)
        model = stack(12)
        for layer in model:
            odd = torch.empty(512 * 512 + 1)[1:].view(512, 512)
            layer.weight = nn.Parameter(odd.copy_(layer.weight))
        return model

    aimdo.configure(vram_limit="8MiB")
    plain, model = build().to(card.device), aimdo.offload(build())
    x = input_for(model, card, rows=1)
    assert model[5].weight.data_ptr() % 64 == plain[5].weight.data_ptr() % 64
    assert torch.equal(model(x), plain(x))
