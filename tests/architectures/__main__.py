"""PYTHONPATH=tests python -m architectures [NAME or LIBRARY ...] [--jobs N]"""

import os

os.environ.setdefault("AIMDO_BACKEND", "sim")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU rules out forking

from .sweep import main

if __name__ == "__main__":
    raise SystemExit(main())
