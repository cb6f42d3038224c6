"""Drivers that page-lock less than NVIDIA's does on Linux. See page_locking.c."""

import subprocess
from pathlib import Path

MIB = 1 << 20
DRIVERS = {"aimdo-no-file-locks": [], "aimdo-1gib-locks": [f"-DMOST_LOCKED_BYTES={1024 * MIB}U"]}
BATCHES, BATCH_BYTES = 8, 32 * MIB


def variables_for(run, folder):
    """Of its worker's environment."""
    if run.offloader not in DRIVERS:
        return {}
    source, library = Path(__file__).with_suffix(".c"), Path(folder, "page_locking.so")
    flags = ["-O2", "-shared", "-fPIC", *DRIVERS[run.offloader]]
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


def pin_batches():
    """As a training loop does beside the model. It fails if aimdo has left torch no share."""
    import torch

    samples = torch.zeros(BATCHES, BATCH_BYTES, dtype=torch.uint8)
    batches = list(torch.utils.data.DataLoader(samples, pin_memory=True, num_workers=2))
    return {"pinned_batches_mib": sum(each.nbytes for each in batches if each.is_pinned()) / MIB}
