"""Finds what would break a program that was written for a release. Additions break none."""

from inspect import Parameter, signature

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _positional(parameters):
    return [name for name, each in parameters.items() if each.kind in POSITIONAL]


def _in_arguments(function, arguments):
    old, new = signature(eval(f"lambda {arguments}: 0")).parameters, signature(function).parameters
    if _positional(new)[: len(_positional(old))] != _positional(old):
        yield f"its positional arguments are now {_positional(new)}"
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif new[name].kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} is now {new[name].kind.description}"
        elif was.default is not Parameter.empty and repr(new[name].default) != repr(was.default):
            yield f"{name} has lost its default of {was.default!r}"
    for name, now in new.items():
        if name not in old and now.default is Parameter.empty and now.kind not in VARIADIC:
            yield f"{name} is new and has no default"


def in_members(owner, members):
    for line in members.strip().splitlines():
        name, called, arguments = line.strip().removesuffix(")").partition("(")
        if not hasattr(owner, name):
            yield f"{name} is gone"
        elif called and not callable(getattr(owner, name)):
            yield f"{name} cannot be called"
        elif called:
            yield from (
                f"{name}: {each}" for each in _in_arguments(getattr(owner, name), arguments)
            )


def in_data(value, shape, path=""):
    kind = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        yield f"{path} is {value!r}"
    elif isinstance(shape, dict):
        for key, part in shape.items():
            yield from (
                in_data(value[key], part, f"{path}/{key}")
                if key in value
                else [f"{path}/{key} is gone"]
            )
    elif isinstance(shape, list):
        if not value:
            yield f"{path} is empty"
        for item in value:
            yield from in_data(item, shape[0], path)
