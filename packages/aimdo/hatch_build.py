"""Pins the other packages to this one's own version."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

EXTRAS = ("comfyui", "cuda", "kernels", "rocm", "sim")


class ExactPins(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = metadata["version"]
        # Never torch: pip must not replace the build that the user chose. And nothing that is not
        # ours, so that a folder of our wheels is enough.
        metadata["dependencies"] = [f"aimdo-core=={version}"]
        metadata["optional-dependencies"] = {name: [f"aimdo-{name}=={version}"] for name in EXTRAS}
