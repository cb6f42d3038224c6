import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DIST = ROOT / "dist"
TOOLS = Path(os.getenv("TOOLS", ROOT / ".cache"))
ZIG_TARGETS = ["x86_64-linux-gnu", "aarch64-linux-gnu", "x86_64-windows-gnu", "aarch64-windows-gnu"]


def wheel(package, platform):
    (found,) = DIST.glob(f"{package}-*-{platform}.whl")
    return found
