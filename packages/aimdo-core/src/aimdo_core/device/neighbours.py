"""Finds the other aimdo processes on a device; native/residency/neighbours.h has the rules."""

import hashlib

from aimdo_core.backend.native import Library
from aimdo_core.base.sizes import GIB

# Names the table's layout, since processes of other releases may be running.
TABLE_VERSION = 1
# A context, the first kernels and the BLAS library.
CONTEXT_BYTES = GIB


def table_name(identity: str) -> str:
    return f"aimdo-{TABLE_VERSION}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def join(library: Library, ordinal: int, identity: str) -> None:
    library.aimdo_neighbours_join(ordinal, table_name(identity).encode(), CONTEXT_BYTES)
