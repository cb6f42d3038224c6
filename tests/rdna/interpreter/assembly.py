"""Parses the compiler's listing of a kernel, and each instruction in it."""

import ast
import functools
import re
from typing import NamedTuple

import numpy as np

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "i": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
TYPES |= {"u24": TYPES["u32"], "i24": TYPES["i32"]}

# Waits, hints and cache controls. RDNA 4's barrier has two halves, of which the second waits.
_NO_EFFECT = re.compile(
    r"s_(wait|delay_alu|clause|nop|sendmsg|setprio|barrier_signal|set_inst_prefetch|inst_prefetch)"
    r"|buffer_gl\d_inv|global_(inv|wb)"
)
_CACHE_MODIFIERS = ("glc", "slc", "dlc", "scope", "th")
# Each generation renamed some instructions. These give each a single name.
_RENAMINGS = [
    (r"^v_(dual|s)_", "v_"),
    (r"_(e32|e64|dpp|sdwa|num|iflag)(?=_|$)", ""),
    (r"^(v_\w+)_nc", r"\1"),
    (r"^s_(add|sub)_co_ci", r"s_\1c"),
    (r"^(s_\w+|v_mad)_co", r"\1"),
    ("s_subb", "s_subc"),
    ("s_ff1", "s_ctz"),
    ("and_not1", "andn2"),
    ("or_not1", "orn2"),
    ("ds_read", "ds_load"),
    ("ds_write", "ds_store"),
    ("_2addr", "2"),
    ("_stride64", "st64"),
    (r"dwordx(\d+)", lambda found: f"b{32 * int(found[1])}"),
    ("dword", "b32"),
    ("_u?byte$|_u?byte(?=_d16)", "_u8"),
    ("_sbyte", "_i8"),
    ("_u?short", "_u16"),
    ("_sshort", "_i16"),
    (r"(atomic_\w+)_x2", r"\1_u64"),
]


class Listing(NamedTuple):
    lines: list[str]
    labels: dict[str, int]  # the line that follows each
    settings: dict[str, int]  # the kernel descriptor's
    arguments: list[tuple[int, int]]  # the offset and the size of each


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    modifiers: dict  # a decoder pops those that it obeys

    @property
    def verb(self):
        """The name without its unit and its types: "mul_hi" for `v_mul_hi_u32`."""
        return "_".join(word for word in self.name.split("_")[1:] if word not in TYPES)

    @property
    def types(self):
        """The first is the result's, and the last is the sources'."""
        return [TYPES[word] for word in self.name.split("_") if word in TYPES]


def parse_listing(text):
    code, _, description = text.partition(".amdhsa_kernel")
    lines, labels = [], {}
    for whole in code.splitlines():
        line = whole.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith(".") and not _NO_EFFECT.match(line):
            lines.append(line)
    settings = re.findall(r"\.amdhsa_(\w+) (\d+)\n", description)
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)", description)
    return Listing(
        lines,
        labels,
        {name: int(value) for name, value in settings},
        [(int(offset), int(size)) for offset, size in arguments],
    )


def parse_instruction(line):
    name, _, rest = line.partition(" ")
    *operands, tail = rest.split(", ")
    last, *words = tail.split(" ")
    modifiers = dict(_modifier(word) for word in words)
    for each in _CACHE_MODIFIERS:
        modifiers.pop(each, None)
    return Instruction(_renamed(name), [*operands, last], modifiers)


@functools.cache
def _renamed(name):
    for old, new in _RENAMINGS:
        name = re.sub(old, new, name)
    return name


@functools.cache
def _modifier(word):
    name, _, value = word.partition(":")
    return name, ast.literal_eval(value) if re.match(r"[-\d\[]", value) else value or True
