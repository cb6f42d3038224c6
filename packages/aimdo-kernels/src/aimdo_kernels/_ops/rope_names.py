"""RoPE, under each of comfy-kitchen's names.

A tensor is `[B, H, S, D]` or `[B, S, H, D]`, and `freqs_cis` broadcasts as `[B,.,.,D/2,2,2]`.
Pairs are neighbours, or with `split_half`, half a head apart. `rms` first norms each head. A name
with `1` takes one tensor, and one that ends in `_` works in place.
"""

from collections.abc import Callable

from torch import Tensor

from .._runtime.calls import operation
from .rope import Form, plan_one, plan_two

One = Callable[[], Tensor]
Two = Callable[[], tuple[Tensor, Tensor]]


@operation
def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Two:
    return plan_two(xq, xk, freqs_cis, Form())


@operation
def apply_rope_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Two:
    return plan_two(xq, xk, freqs_cis, Form(in_place=True))


@operation
def apply_rope1(x: Tensor, freqs_cis: Tensor) -> One:
    return plan_one(x, freqs_cis, Form())


@operation
def apply_rope1_(x: Tensor, freqs_cis: Tensor) -> One:
    return plan_one(x, freqs_cis, Form(in_place=True))


@operation
def apply_rope_split_half(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Two:
    return plan_two(xq, xk, freqs_cis, Form(split=True))


@operation
def apply_rope_split_half_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Two:
    return plan_two(xq, xk, freqs_cis, Form(split=True, in_place=True))


@operation
def apply_rope_split_half1(x: Tensor, freqs_cis: Tensor) -> One:
    return plan_one(x, freqs_cis, Form(split=True))


@operation
def apply_rope_split_half1_(x: Tensor, freqs_cis: Tensor) -> One:
    return plan_one(x, freqs_cis, Form(split=True, in_place=True))


@operation
def rms_rope(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Two:
    return plan_two(q, k, freqs_cis, Form(epsilon=epsilon), q_scale, k_scale)


@operation
def rms_rope_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Two:
    return plan_two(q, k, freqs_cis, Form(in_place=True, epsilon=epsilon), q_scale, k_scale)


@operation
def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> One:
    return plan_one(x, freqs_cis, Form(epsilon=epsilon), scale)


@operation
def rms_rope1_(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> One:
    return plan_one(x, freqs_cis, Form(in_place=True, epsilon=epsilon), scale)


@operation
def rms_rope_split_half(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> Two:
    return plan_two(
        q, k, freqs_cis, Form(split=True, epsilon=epsilon, rot_dim=rot_dim), q_scale, k_scale
    )


@operation
def rms_rope_split_half_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> Two:
    return plan_two(
        q,
        k,
        freqs_cis,
        Form(split=True, in_place=True, epsilon=epsilon, rot_dim=rot_dim),
        q_scale,
        k_scale,
    )


@operation
def rms_rope_split_half1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> One:
    return plan_one(x, freqs_cis, Form(split=True, epsilon=epsilon), scale)


@operation
def rms_rope_split_half1_(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> One:
    return plan_one(x, freqs_cis, Form(split=True, in_place=True, epsilon=epsilon), scale)
