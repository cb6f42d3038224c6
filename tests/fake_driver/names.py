"""The libraries that make up a fake driver: each one's file, by its role."""

LINUX = {
    "cuda": {"driver": "libcuda.so.1", "torch": "libcudart.so.13", "c10": "libc10_cuda.so"},
    "rocm": {
        "driver": "libamdhip64.so",
        "c10": "libc10_hip.so",
        "torch": "libtorch_hip.so",
        "driver_7": "other/libamdhip64.so.7",
        "driver_5": "other/libamdhip64.so",
        "decoy_7": "decoys/libamdhip64.so.7",
        "decoy_6": "decoys/libamdhip64.so.6",
    },
}
WINDOWS = {
    "cuda": {"driver": "nvcuda.dll", "torch": "nvcudart_hybrid64.dll", "c10": "c10_cuda.dll"},
    "rocm": {
        "driver": "amdhip64.dll",
        "c10": "c10_hip.dll",
        "torch": "torch_hip.dll",
        "driver_7": "other/amdhip64_7.dll",
        "driver_5": "other/amdhip64.dll",
        "decoy_7": "decoys/amdhip64_7.dll",
        "decoy_6": "decoys/amdhip64_6.dll",
    },
}


def library_names(vendor, windows):
    return (WINDOWS if windows else LINUX)[vendor]
