"""Runs a loader, and leaves the weights of its models waiting in their files."""

from collections.abc import Callable
from typing import Any

from aimdo_core.integrations import gguf
from aimdo_core.integrations.device_maps import without_device_map
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.targets import components_of, is_modular, members_of, modules_of

from .leftovers import untie
from .pending import LayerScanner
from .watching import watching


def run_loader(
    context: LoadContext,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    take: Callable[[Any], object],
) -> Any:
    """`take` offloads what it will of the result, and returns the models that are to wait."""
    scanner, waiting = LayerScanner(context), None
    try:
        result = _call(context, scanner, function, args, kwargs)
        waiting = take(result)
    except BaseException:
        context.unread.weights.clear()  # or the traceback's model would be read into RAM
        raise
    finally:
        untie(context, modules_of(waiting).values() if waiting else ())
    return result


def _call(
    context: LoadContext, scanner: LayerScanner, function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    kwargs = without_device_map(kwargs)
    try:
        return watching(context, scanner, lambda: function(*args, **kwargs))
    except Exception as failure:
        gguf.explain_failure((*args, *kwargs.values()), failure)
        raise


def models_in(result: object) -> list[object]:
    """A loader may return other things beside them, such as a tokenizer."""
    return [each for _, each in members_of(result) if components_of(each) or is_modular(each)]
