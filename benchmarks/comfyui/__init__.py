"""A real ComfyUI, on aimdo and on comfy-aimdo."""
