"""Puts ComfyUI's models on aimdo's engine. docs/design.md says how."""
