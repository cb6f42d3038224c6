"""How much to run. With no variables set, it is what CI has time for."""

import os

TARGETS = os.getenv("RDNA_TARGETS", "gfx1030,gfx1100,gfx1201").split(",")
# So many odd calls of each operation. It also runs everything a second time, with the instructions
# that tensors of 2 GiB or more get, and with the last wave first.
SEEDS = int(os.getenv("RDNA_SEEDS", "0"))
