"""The C core as each plugin ships it."""

import ctypes
import importlib
import re
import subprocess
from ctypes import c_char, c_char_p, c_int, c_int64, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path

import pytest

from aimdo_core.backend import native
from aimdo_sim import _controls

pytestmark = pytest.mark.tooling

PACKAGES = Path(__file__).parents[2] / "packages"
FOLDERS = [PACKAGES / "aimdo-core/native", PACKAGES / "aimdo-sim/native"]

C_TYPES = {
    None: "void",
    c_char: "char",
    c_char_p: "const char *",
    c_int: "int",
    c_int64: "int64_t",
    c_uint16: "uint16_t",
    c_uint32: "uint32_t",
    c_uint64: "uint64_t",
    c_void_p: "void *",
    ctypes.POINTER(c_uint64): "void *",
}
# The arguments, counted from 1, that are native._FAST_U: a uint64 passed as a pointer, for speed.
FAST_ARGUMENTS = {
    "aimdo_vbar_fault": (2, 3),
    "aimdo_vbar_unpin": (2, 3),
    "aimdo_vbar_unpin_if_pinned": (2, 3),
    "aimdo_weight_release": (2,),
}
# C++ can take a function's type apart. To ctypes, all pointers but strings are alike.
PRELUDE = """
#define _Thread_local thread_local
#include "sim.h"
template <class T> struct seen { using type = T; };
template <class T> struct seen<T *> { using type = void *; };
template <> struct seen<const char *> { using type = const char *; };
template <class R, class... A> struct seen<R(A...)> {
    using type = typename seen<R>::type(typename seen<A>::type...);
};
#define IS(name, ...) __is_same(seen<decltype(name)>::type, __VA_ARGS__)
static_assert(sizeof(void *) == sizeof(uint64_t));
"""


@pytest.mark.parametrize("name", ["cuda", "rocm", "sim"])
def test_library_exports_only_what_the_headers_declare(name):
    plugin = importlib.import_module(f"aimdo_{name}").plugin
    headers = [FOLDERS[0] / "aimdo.h", *(PACKAGES / f"aimdo-{plugin.name}/native").glob("*.h")]
    text = "".join(header.read_text() for header in headers)
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", plugin._library_path], text=True
    )
    exported = set(re.findall(r" T (?!_init|_fini)(\w+)", symbols))
    assert exported == set(re.findall(r"^AIMDO_EXPORT [^(]*?(\w+)\(", text, re.MULTILINE))


def test_python_mirrors_the_header():
    header = (FOLDERS[0] / "aimdo.h").read_text()
    for name, body in re.findall(r"typedef struct aimdo_(\w+) \{(.*?)\}", header, re.DOTALL):
        mirror = getattr(native, name.title().replace("_", ""))
        assert [field for field, _ in mirror._fields_] == re.findall(
            r"^ +\w+ \*?(\w+)[;\[]", body, re.MULTILINE
        )
    for name, value in re.findall(r"AIMDO_(\w+) = (-\d+),", header):
        assert getattr(native, name) == int(value)
    assert set(native.NOTICES) == set(map(int, re.findall(r"AIMDO_NOTICE_\w+ = (\d+)", header)))


def spell(kind):
    return C_TYPES.get(kind) or f"{spell(kind._type_)}[{kind._length_}]"


def function_claims(name, result, *arguments):
    spelled = (
        "uint64_t" if kind is c_void_p and place in FAST_ARGUMENTS.get(name, ()) else spell(kind)
        for place, kind in enumerate(arguments, 1)
    )
    return {name: f"IS({name}, {spell(result)}({', '.join(spelled)}))"}


def struct_claims(mirror):
    name = "aimdo" + re.sub("[A-Z]", r"_\g<0>", mirror.__name__).lower()
    claims = {f"size of {name}": f"sizeof({name}) == {ctypes.sizeof(mirror)}"}
    for field, kind in mirror._fields_:
        offset = getattr(mirror, field).offset
        claims[f"type of {name}.{field}"] = f"IS({name}::{field}, {spell(kind)})"
        claims[f"offset of {name}.{field}"] = f"offsetof({name}, {field}) == {offset}"
    return claims


def refuted(claims):
    """The names of those that the compiler finds untrue of aimdo.h and sim.h."""
    lines = [f'static_assert({claim}, "<{name}>");' for name, claim in claims.items()]
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        *(f"-I{each}" for each in FOLDERS),
        "-xc++",
        "-",
    ]
    source = "\n".join([PRELUDE, *lines])
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    errors = "\n".join(re.findall("error: .*", result.stderr))
    names = {name for name in claims if f"<{name}>" in errors}
    assert names or result.returncode == 0, result.stderr
    return names


def test_functions_have_the_headers_types(card):
    library, claims = card.controls, {}
    for name, function in vars(library).items():
        if name.startswith("aimdo_") and function.argtypes is not None:
            claims |= function_claims(name, function.restype, *function.argtypes)
    assert set(claims) >= {f"aimdo_{name}" for name in native._SIGNATURES | _controls._CONTROLS}
    for function in (library.await_sleep, library.move):
        claims |= function_claims(function.__name__, function.restype, *function.argtypes)
    # These declare no arguments: callers pass a reference to a Range.
    for function in (library.pin_range, library.unpin_range):
        claims |= function_claims(function.__name__, function.restype, c_void_p)
    assert refuted(claims) == set()


def test_structures_have_the_headers_layout():
    claims = {}
    for value in [*vars(native).values(), *vars(_controls).values()]:
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            claims |= struct_claims(value)
    assert {"size of aimdo_range", "size of aimdo_sim_info"} <= set(claims)
    assert refuted(claims) == set()


@pytest.mark.parametrize(
    "signature",
    [
        ("aimdo_device_free_bytes", c_int, c_void_p),
        ("aimdo_device_free_bytes", c_uint64, c_void_p),
        ("aimdo_device_free_bytes", None, c_void_p),
        ("aimdo_vbar_shed", c_int, c_void_p, c_uint32),
        ("aimdo_vbar_shed", c_int, c_void_p, c_int64),
        ("aimdo_vbar_shed", c_int, c_void_p, c_void_p),
        ("aimdo_vbar_shed", c_int, c_uint64, c_uint64),
        ("aimdo_vbar_shed", c_int, c_void_p),
        ("aimdo_file_view_address", c_char_p, c_void_p),
    ],
)
def test_wrong_signature_is_caught(signature):
    assert refuted(function_claims(*signature)) == {signature[0]}


@pytest.mark.parametrize(
    ("mirror", "field", "kind", "expected"),
    [
        ("FileSpan", "handle", c_uint64, "type of aimdo_file_span.handle"),
        ("Range", "vbar", c_uint64, "type of aimdo_range.vbar"),
        ("WeightSpec", "page_locked", c_uint64, "offset of aimdo_weight_spec.used_before"),
        ("DeviceTraits", "name", c_char * 255, "type of aimdo_device_traits.name"),
        ("Pass", "staging_wait_ns", None, "size of aimdo_pass"),
    ],
)
def test_wrong_field_is_caught(mirror, field, kind, expected):
    fields = dict(getattr(native, mirror)._fields_) | {field: kind}
    kept = [(name, each) for name, each in fields.items() if each]
    assert expected in refuted(struct_claims(type(mirror, (ctypes.Structure,), {"_fields_": kept})))


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_library_without_a_driver_fails_cleanly(name):
    library = importlib.import_module(f"aimdo_{name}").plugin._library
    assert library.aimdo_hooks_install() == 0
    with pytest.raises(native.AimdoError, match="could not open device 63"):
        library.create("device_open", 63)
