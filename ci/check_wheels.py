"""Fails unless a folder holds a whole release, and each wheel is what it claims to be."""

import io
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pefile
from elftools.elf.elffile import ELFFile

PURE = ("aimdo", "aimdo_comfyui", "aimdo_core", "aimdo_kernels")
PLUGINS = ("aimdo_cuda", "aimdo_rocm", "aimdo_sim")
MACHINES = {
    "manylinux_2_17_x86_64": "EM_X86_64",
    "manylinux_2_17_aarch64": "EM_AARCH64",
    "win_amd64": "IMAGE_FILE_MACHINE_AMD64",
    "win_arm64": "IMAGE_FILE_MACHINE_ARM64",
}
SYSTEM_LIBRARY = re.compile(
    r"lib(c|dl|pthread)\.so\.\d|ld-linux-.*|kernel32\.dll|api-ms-win-crt-.*\.dll", re.IGNORECASE
)
ELF_MAGIC, PE_MAGIC = b"\x7fELF", b"MZ"


@dataclass
class Binary:
    machine: str
    exports: list[str]
    links: list[str]


def read_elf(data: bytes) -> Binary:
    elf = ELFFile(io.BytesIO(data))
    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    return Binary(
        elf["e_machine"],
        [
            s.name
            for s in symbols
            if s["st_shndx"] != "SHN_UNDEF" and s["st_info"].bind != "STB_LOCAL"
        ],
        [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")],
    )


def read_pe(data: bytes) -> Binary:
    pe = pefile.PE(data=data)
    imports = [*pe.DIRECTORY_ENTRY_IMPORT, *getattr(pe, "DIRECTORY_ENTRY_DELAY_IMPORT", [])]
    return Binary(
        pefile.MACHINE_TYPE[pe.FILE_HEADER.Machine],
        [symbol.name.decode() for symbol in pe.DIRECTORY_ENTRY_EXPORT.symbols],
        [entry.dll.decode() for entry in imports],
    )


def identity(wheel: Path) -> tuple[str, str]:
    """The package and the platform. auditwheel adds older names for the same platform."""
    package, *_, platforms = wheel.stem.split("-")
    return package, next((p for p in platforms.split(".") if p in MACHINES), platforms)


def auditwheel_agrees(wheel: Path) -> bool:
    command = [sys.executable, "-m", "auditwheel", "show", str(wheel)]
    verdict = " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())
    found = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', verdict)
    return bool(found and int(found[1]) <= 17)


def binary_faults(data: bytes, platform: str) -> Iterator[str]:
    binary = read_elf(data) if data.startswith(ELF_MAGIC) else read_pe(data)
    if binary.machine != MACHINES[platform]:
        yield f"its library is for {binary.machine}"
    if "aimdo_abi_version" not in binary.exports:
        yield "it does not export aimdo_abi_version"
    # An old linker exports these two from every library.
    exports = set(binary.exports) - {"_init", "_fini"}
    yield from (f"it exports {name}" for name in exports if not name.startswith("aimdo_"))
    yield from (f"it links {name}" for name in binary.links if not SYSTEM_LIBRARY.fullmatch(name))


def wheel_faults(wheel: Path) -> Iterator[str]:
    package, platform = identity(wheel)
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    record = next(data for name, data in files.items() if name.endswith(".dist-info/WHEEL"))
    tag = f"py3-none-{platform}"
    if "-py3-none-" not in wheel.name or f"Tag: {tag}" not in record.decode().splitlines():
        yield f"it is not tagged {tag} both in its name and inside"
    if platform not in (["any"] if package in PURE else MACHINES):
        yield f"{platform} is not a platform for {package}"
        return

    library = (
        f"{package}/{package}.dll" if platform.startswith("win") else f"{package}/lib{package}.so"
    )
    expected = [] if package in PURE else [library]
    found = [name for name, data in files.items() if data.startswith((ELF_MAGIC, PE_MAGIC))]
    if found != expected:
        yield f"its binaries are {found}, and should be {expected}"
    elif found:
        yield from binary_faults(files[library], platform)
        if platform.startswith("manylinux") and not auditwheel_agrees(wheel):
            yield f"auditwheel does not find it consistent with {platform}"


def release_faults(folder: Path) -> Iterator[str]:
    wheels = sorted(folder.glob("*.whl"))
    wanted = {(name, "any") for name in PURE} | {(n, p) for n in PLUGINS for p in MACHINES}
    for package, platform in sorted(wanted - set(map(identity, wheels))):
        yield f"there is no wheel of {package} for {platform}"
    for wheel in wheels:
        yield from (f"{wheel.name}: {fault}" for fault in wheel_faults(wheel))


if __name__ == "__main__":
    sys.exit("\n".join(release_faults(Path(sys.argv[1]))) or print("Every wheel passes."))
