"""The modules that `install()` presents as `comfy_aimdo`. So they import nothing relatively."""
