"""The modules in what a user passes: a module, a pipeline, or a list of those."""

from collections.abc import Iterator, Mapping

from torch import nn

from aimdo_core.base.errors import ArgumentTypeError
from aimdo_core.checkpoint.conventions import is_of


def members_of(target: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Itself, unless it is a list. Each is named by its index."""
    if isinstance(target, (list, tuple)) and target:
        for index, member in enumerate(target):
            yield from members_of(member, f"{name}.{index}".lstrip("."))
    else:
        yield name, target


def is_task_pipeline(target: object) -> bool:
    """A transformers Pipeline."""
    return not isinstance(target, nn.Module) and is_of("transformers", target)


def is_modular(target: object) -> bool:
    """A pipeline that loads its components later, as diffusers' ModularPipeline does."""
    return not isinstance(target, nn.Module) and hasattr(type(target), "load_components")


def components_of(member: object) -> dict[str, nn.Module]:
    if isinstance(member, nn.Module):
        return {"": member}
    components = vars(member) if is_task_pipeline(member) else getattr(member, "components", None)
    parts = components.items() if isinstance(components, Mapping) else ()
    return {name: part for name, part in parts if isinstance(part, nn.Module)}


def _components_of(member: object) -> dict[str, nn.Module]:
    if not (modules := components_of(member)) and not is_modular(member):
        kind = "an empty list" if isinstance(member, list) else f"a {type(member).__name__}"
        raise ArgumentTypeError(
            f"cannot work on {kind}: pass a torch.nn.Module, a transformers Pipeline, a pipeline "
            "with modules in its `components`, or a list of those"
        )
    return modules


def modules_of(target: object) -> dict[str, nn.Module]:
    """By the name of the component, which a module on its own does not have."""
    names = {
        module: f"{index}.{component}".strip(".")
        for index, member in members_of(target)
        for component, module in _components_of(member).items()
    }
    return {name: module for module, name in names.items()}
