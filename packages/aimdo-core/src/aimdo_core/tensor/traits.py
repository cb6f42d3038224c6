"""What an operator does to its arguments, as far as its schema and our table tell."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from aimdo_core.torch_compat import internals

from . import reshaping, writes
from .operators import Place, Slicing, argument_at
from .special import SPECIAL_OPERATORS, Handler

# Their operators write to no more than their schemas say, and keep nothing.
TRUSTED_NAMESPACES = {
    *("aten", "inductor", "mkl", "mkldnn", "onednn", "prim", "prims", "quantized"),
    *("aimdo", "bitsandbytes", "comfy_kitchen", "quanto", "torchao", "transformers"),
}


@dataclass(frozen=True)
class Traits:
    composite: bool
    view: bool
    # Under inference_mode it arrives whole, and `to` or `reshape` may or may not be a view.
    needs_decomposing: bool
    reshapes_in_place: bool
    # It may go on using its tensors after it has returned, and declares no writes.
    communicates: bool
    # It does the same to each place of its lists, as optimisers' kernels do.
    multi_tensor: bool
    written: tuple[Place, ...]
    # It is torch's own, and only reads its tensors, none of which comes in a list.
    just_reads: bool
    # Nothing vouches for its schema, so it may write to any tensor, or keep it.
    untrusted: bool
    # If there is one, the flag without which it writes nothing that it does not declare.
    training_flag: Place | None
    slicing: Slicing | None
    handler: Handler | None

    def written_arguments(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        flag = self.training_flag
        if flag and argument_at(flag, args, kwargs) is False:
            return []
        return [argument_at(place, args, kwargs) for place in self.written]


def _may_write_undeclared(func: Any, schema: Any, argument: Any) -> bool:
    if "Tensor" not in str(argument.type):
        return False
    if func.namespace == "aten":  # where only the norms' running statistics go undeclared
        return bool(argument.name.startswith("running_") and "backward" not in schema.name)
    # Extensions often declare nothing. One that returns nothing, or is named so, writes something.
    return not schema.is_mutable and (schema.name.endswith("_") or not schema.returns)


@functools.cache
def traits_of(func: Any) -> Traits:
    schema = internals.schema_of(func)
    places = {(at, each.name): each for at, each in enumerate(schema.arguments)}
    declared = [at for at, each in places.items() if each.alias_info and each.alias_info.is_write]
    unsure = [at for at, each in places.items() if _may_write_undeclared(func, schema, each)]
    flags = [at for at in places if at[1] == "training"]
    # Older versions write its running statistics even when they are not training.
    has_hidden_write = func is torch.ops.aten.instance_norm.default
    has_hidden_view = func is torch.ops.aten.type_as.default
    composite = internals.can_decompose(func) and func.namespace != "prim"
    written = tuple(dict.fromkeys([*declared, *unsure]))
    takes_lists = any(
        "List[" in (kind := str(a.type)) and "Tensor" in kind for a in places.values()
    )
    reshapes_in_place = torch.Tag.inplace_view in func.tags
    is_special = func.is_view or reshapes_in_place or func.namespace != "aten"
    special = SPECIAL_OPERATORS.get(func.name())
    handler: Handler | None = None
    if reshapes_in_place:
        handler = reshaping.reshape
    elif callable(special):
        handler = special
        is_special |= func is not internals.TO_COPY  # most are casts, which are ordinary reads
    elif written:
        handler = writes.write_rows
    return Traits(
        composite=composite,
        view=func.is_view,
        needs_decomposing=composite
        and bool(func.is_view or declared or has_hidden_write or has_hidden_view),
        reshapes_in_place=reshapes_in_place,
        communicates="c10d" in func.namespace or func.namespace == "symm_mem",
        multi_tensor=func.__name__.startswith(internals.MULTI_TENSOR_PREFIXES)
        and len(schema.returns) <= 1,
        written=written,
        just_reads=not (written or takes_lists or is_special),
        untrusted=func.namespace not in TRUSTED_NAMESPACES
        and torch.Tag.pt2_compliant_tag not in func.tags,
        training_flag=flags[0] if flags and func.namespace == "aten" and not declared else None,
        slicing=special if isinstance(special, Slicing) else None,
        handler=handler,
    )
