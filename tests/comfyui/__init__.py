"""comfy-aimdo's interface, row by row."""

import aimdo_comfyui

aimdo_comfyui.install()
