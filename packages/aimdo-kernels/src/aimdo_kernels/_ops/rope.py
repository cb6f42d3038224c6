"""RoPE, under each of comfy-kitchen's names.

A tensor is `[B, H, S, D]` or `[B, S, H, D]`, and `freqs_cis` broadcasts as `[B,.,.,D/2,2,2]`.
Pairs are neighbours, or with `split_half`, half a head apart. `rms` first norms each head. A name
with `1` takes one tensor, and one that ends in `_` works in place.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any, Concatenate, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from aimdo_core.base.errors import DriverError
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.plain_tensors import elements_spanned
from aimdo_core.torch_compat.triton_floats import jit, read, rounded, write

from .._runtime.calls import (
    FLOATS,
    Arguments,
    Result,
    ceil_div,
    launch,
    need,
    need_programs,
    need_tensor,
    operation,
    power_of_two,
)
from .._runtime.launch_cache import mark_dirty, replay_only_if, tracked
from .._runtime.withdrawing import Withdrawn

MAX_WIDTH, ELEMENTS_PER_PROGRAM, ELEMENTS_PER_WARP = 1024, 1024, 256
One = Callable[[], Tensor]
Two = Callable[[], tuple[Tensor, Tensor]]


@jit
def _normed(x: tl.tensor, norm: tl.tensor, gains: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return rounded(x * norm[:, None] * gains, T)


@jit
def rope(
    x: tl.tensor,
    freqs: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    freqs_0: tl.tensor,
    freqs_1: tl.tensor,
    freqs_2: tl.tensor,
    X_STEP: tl.constexpr,
    OUT_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """A program has several heads of one token. With no `freqs_2`, they share their angles."""
    T: tl.constexpr = x.dtype.element_ty
    F: tl.constexpr = freqs.dtype.element_ty
    pieces = tl.cdiv(heads, HEADS)
    row = tl.program_id(0) // pieces
    i, j = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    head = (tl.program_id(0) % pieces * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    x, out = x + i * x_0 + j * x_1 + head * x_2, out + i * out_0 + j * out_1 + head * out_2
    pair, column = tl.arange(0, BLOCK // 2)[None, :], tl.arange(0, BLOCK)[None, :]
    is_pair, is_rest = pair < PAIRS, (column >= 2 * PAIRS) & (column < WIDTH)
    pair, column, is_head = pair.to(tl.int64), column.to(tl.int64), head < heads

    if SPLIT:
        a = read(x + pair * X_STEP, is_head & is_pair)
        b = read(x + (PAIRS + pair) * X_STEP, is_head & is_pair)
    else:
        both = read(x + column * X_STEP, is_head & (column < WIDTH))
        a, b = tl.split(tl.reshape(both, (HEADS, BLOCK // 2, 2)))
    if gains is not None:
        squares = tl.sum(a * a + b * b, 1)
        if 2 * PAIRS < WIDTH:
            rest = read(x + column * X_STEP, is_head & is_rest)
            squares += tl.sum(rest * rest, 1)
        norm = tl.rsqrt(squares / WIDTH + epsilon)
        first = gains + (pair if SPLIT else 2 * pair)
        a = _normed(a, norm, read(first, is_pair), T)
        b = _normed(b, norm, read(first + (PAIRS if SPLIT else 1), is_pair), T)
        if 2 * PAIRS < WIDTH:
            rest = _normed(rest, norm, read(gains + column, is_rest), T)
            write(out + column * OUT_STEP, rest, is_head & is_rest)

    entry = tl.arange(0, 2 * BLOCK)[None, :]
    freqs, is_entry = freqs + i * freqs_0 + j * freqs_1 + entry, entry < 4 * PAIRS
    if freqs_2 is not None:
        freqs, is_entry = freqs + head * freqs_2, is_entry & is_head
    of_a, of_b = tl.split(tl.reshape(read(freqs, is_entry), (freqs.shape[0], BLOCK // 2, 2, 2)))
    a_of_a, b_of_a = tl.split(of_a)
    a_of_b, b_of_b = tl.split(of_b)
    a, b = rounded(a, F), rounded(b, F)
    new_a = rounded(rounded(a_of_a * a, F) + a_of_b * b, F)
    if SPLIT:
        write(out + pair * OUT_STEP, new_a, is_head & is_pair)
        new_b = rounded(rounded(b_of_b * b, F) + b_of_a * a, F)
        write(out + (PAIRS + pair) * OUT_STEP, new_b, is_head & is_pair)
    else:
        new_b = rounded(rounded(b_of_a * a, F) + b_of_b * b, F)
        write(out + column * OUT_STEP, tl.interleave(new_a, new_b), is_head & (column < WIDTH))


class Form(NamedTuple):
    split: bool = False
    in_place: bool = False
    epsilon: float | None = None  # if it has a norm
    rot_dim: int = 0


def _is_one_to_one(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether strides and sizes give each element an address of its own, by a sufficient test."""
    reach = 0
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def _test_of_being_apart(x: Tensor, y: Tensor) -> Callable[[Tensor, Tensor], bool]:
    """For tensors that are laid out as these are."""
    x_bytes, y_bytes = (elements_spanned(t.shape, t.stride()) * t.element_size() for t in (x, y))
    gap = y.data_ptr() - x.data_ptr()
    steps, rest = divmod(abs(gap), x.element_size())
    # As q and k are in a fused projection: then they are like one tensor with another axis.
    are_alike = (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype) and not rest
    are_fused = are_alike and _is_one_to_one([*zip(x.stride(), x.shape, strict=True), (steps, 2)])

    def are_apart(x: Tensor, y: Tensor) -> bool:
        now = y.data_ptr() - x.data_ptr()
        return not -y_bytes < now < x_bytes or (are_fused and now == gap)

    return are_apart


def _need_writable(written: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    need(not any(each.requires_grad for each in (*written, *others)), "in place takes no gradients")
    for x in written:
        need(not isinstance(x, OffloadedTensor), "an offloaded weight cannot be rotated in place")
        is_whole = _is_one_to_one(zip(x.stride(), x.shape, strict=True))
        need(is_whole, "a tensor that is changed in place must not overlap itself")
    pairs = (*combinations(written, 2), *product(written, others))
    for x, y in pairs:
        if not isinstance(y, OffloadedTensor):
            replay_only_if(are_apart := _test_of_being_apart(x, y), x, y)
            need(are_apart(x, y), "tensors that are changed must not overlap others")


def _plan_tensor(
    x: Tensor, freqs: Tensor, gains: Tensor | None, form: Form
) -> Callable[..., Tensor]:
    need_tensor("x", x, FLOATS)
    need_tensor("freqs_cis", freqs, FLOATS, x)
    need((x.ndim, freqs.ndim) == (4, 6), "x must have 4 axes, and freqs_cis 6")
    width = x.shape[3]
    pairs, odd = divmod(form.rot_dim or width, 2)
    need(not odd and 0 < 2 * pairs <= width <= MAX_WIDTH, "a head must be even, and at most 1024")
    need(freqs.shape[3:] == (pairs, 2, 2), "freqs_cis must have a 2 x 2 matrix for each pair")
    if not form.split and x.shape[2] > 1:
        freqs = freqs[:, :, : x.shape[2]]
    sizes = zip(freqs.shape[:3], x.shape, strict=False)
    need(all(size in (1, whole) for size, whole in sizes), "freqs_cis must broadcast over x")
    if form.epsilon is not None or gains is not None:
        need(isinstance(form.epsilon, (int, float)), "epsilon must be a number")
        need_tensor("scale", gains, FLOATS, x)
        need(getattr(gains, "shape", None) == (width,), "a scale must have the size of a head")
    # The heads are along the axis over which the angles stay the same.
    order = (
        (0, 2, 1) if freqs.shape[1] == 1 and x.shape[1] > 1 and freqs.shape[2] > 1 else (0, 1, 2)
    )
    batch, tokens, heads = (x.shape[axis] for axis in order)
    block = power_of_two(width)
    heads_at_once = min(power_of_two(heads), ELEMENTS_PER_PROGRAM // block)
    need_programs(programs := batch * tokens * ceil_div(heads, heads_at_once))

    def run(programs: int = programs) -> Tensor:
        out = x if form.in_place else tracked(torch.empty_like(x))
        angles = freqs if freqs.stride()[3:] == (4, 2, 1) else freqs.contiguous()
        angles = angles.expand(*x.shape[:3], pairs, 2, 2)
        strides = [each.stride(axis) for each in (x, out, angles) for axis in order]
        launch(
            *(rope, programs, x, angles, None if gains is None else gains.contiguous(), out),
            *(float(form.epsilon or 0), tokens, heads, *strides[:-1], strides[-1] or None),
            *(x.stride(3), out.stride(3), width, pairs, heads_at_once, block, form.split),
            num_warps=max(1, heads_at_once * block // ELEMENTS_PER_WARP),
        )
        if form.in_place and programs:
            mark_dirty(x)
        return out

    return run


def _plan_one(x: Tensor, freqs: Tensor, form: Form, gains: Tensor | None = None) -> One:
    run = _plan_tensor(x, freqs, gains, form)
    if form.in_place:
        _need_writable([x], [freqs] if gains is None else [freqs, gains])
    return run


def _plan_two(
    q: Tensor,
    k: Tensor,
    freqs: Tensor,
    form: Form,
    q_gains: Tensor | None = None,
    k_gains: Tensor | None = None,
) -> Two:
    k_gains = q_gains if k_gains is None else k_gains
    first, second = _plan_tensor(q, freqs, q_gains, form), _plan_tensor(k, freqs, k_gains, form)
    if not form.in_place:
        return lambda: (first(), second())
    _need_writable([q, k], [each for each in (freqs, q_gains, k_gains) if each is not None])

    def run() -> tuple[Tensor, Tensor]:
        # Once q has turned, the next back end would turn it again. So k's kernel is loaded first.
        second(programs=0)
        first()
        try:
            return q, second()
        except Withdrawn as error:
            raise DriverError(f"q was rotated in place, but k could not be: {error}") from error

    return run


def _apply_one(form: Form, /, x: Tensor, freqs_cis: Tensor) -> One:
    return _plan_one(x, freqs_cis, form)


def _apply_two(form: Form, /, xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Two:
    return _plan_two(xq, xk, freqs_cis, form)


def _rms_one(
    form: Form, /, x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> One:
    return _plan_one(x, freqs_cis, form._replace(epsilon=epsilon), scale)


def _rms_two(
    form: Form,
    /,
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Two:
    return _plan_two(q, k, freqs_cis, form._replace(epsilon=epsilon), q_scale, k_scale)


def _rms_two_in_part(
    form: Form,
    /,
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> Two:
    return _rms_two(form._replace(rot_dim=rot_dim), q, k, freqs_cis, q_scale, k_scale, epsilon)


def _pair(
    name: str, plan: Callable[Concatenate[Form, Arguments], Callable[[], Result]]
) -> list[Callable[Arguments, Result]]:
    """The operation of that name, and the one that works in place."""
    pair = []
    for each in (name, f"{name}_"):
        bound: Any = partial(plan, Form(split="split_half" in name, in_place=each != name))
        vars(bound).update(__name__=each, __qualname__=each, __module__=__name__, __doc__=None)
        pair.append(operation(bound))
    return pair


apply_rope, apply_rope_ = _pair("apply_rope", _apply_two)
apply_rope1, apply_rope1_ = _pair("apply_rope1", _apply_one)
apply_rope_split_half, apply_rope_split_half_ = _pair("apply_rope_split_half", _apply_two)
apply_rope_split_half1, apply_rope_split_half1_ = _pair("apply_rope_split_half1", _apply_one)
rms_rope, rms_rope_ = _pair("rms_rope", _rms_two)
rms_rope1, rms_rope1_ = _pair("rms_rope1", _rms_one)
rms_rope_split_half, rms_rope_split_half_ = _pair("rms_rope_split_half", _rms_two_in_part)
rms_rope_split_half1, rms_rope_split_half1_ = _pair("rms_rope_split_half1", _rms_one)
