"""The check on wheels catches what it should, and the release's configuration is sound."""

import runpy
import subprocess
import sys
import zipfile

import pytest

from .places import DIST, ROOT, TOOLS, wheel

pytestmark = pytest.mark.toolchains

LINUX, LIBRARY = "manylinux_2_17_x86_64", "aimdo_rocm/libaimdo_rocm.so"
EXPORT = "int aimdo_abi_version(void) { return 1; }"


@pytest.fixture(scope="module")
def checker():
    return runpy.run_path(str(ROOT / "ci/check_wheels.py"))


def contents(package, platform):
    with zipfile.ZipFile(wheel(package, platform)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def faults(checker, folder, changes, platform=LINUX, named=None):
    path = folder / wheel("aimdo_rocm", named or platform).name
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (contents("aimdo_rocm", platform) | changes).items():
            if data is not None:
                archive.writestr(name, data)
    return "\n".join(checker["wheel_faults"](path))


def compiled(folder, source, *flags, target="x86_64-linux-gnu.2.17"):
    (folder / "library.c").write_text(source)
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O2", "-s", "-shared"]
    subprocess.run([*command, "library.c", *flags, "-o", "out.dll"], cwd=folder, check=True)
    return (folder / "out.dll").read_bytes()


def test_release_is_whole_and_sound(checker, tmp_path):
    assert list(checker["release_faults"](DIST)) == []
    assert "there is no wheel of aimdo_rocm for win_arm64" in checker["release_faults"](tmp_path)


def test_library_must_be_there_and_alone(checker, tmp_path):
    assert faults(checker, tmp_path, {}) == ""
    assert "its binaries are []" in faults(checker, tmp_path, {LIBRARY: None})
    stray = contents("aimdo_cuda", LINUX)["aimdo_cuda/libaimdo_cuda.so"]
    assert "notes.txt" in faults(checker, tmp_path, {"aimdo_rocm/notes.txt": stray})


def test_tag_must_be_true(checker, tmp_path):
    found = faults(checker, tmp_path, {}, "manylinux_2_17_aarch64", named=LINUX)
    assert "is not tagged" in found
    assert "its library is for EM_AARCH64" in found


def test_newer_glibc_than_the_tag_allows_is_caught(checker, tmp_path):
    source = "int gettid(void); int aimdo_abi_version(void) { return gettid(); }"
    library = compiled(tmp_path, source, target="x86_64-linux-gnu.2.31")
    assert "auditwheel does not" in faults(checker, tmp_path, {LIBRARY: library})


def test_stray_export_is_caught(checker, tmp_path):
    library = compiled(tmp_path, f"{EXPORT} int cleanup;")
    assert faults(checker, tmp_path, {LIBRARY: library}) == "it exports cleanup"


@pytest.mark.parametrize(
    ("platform", "target", "name", "runtime"),
    [
        (LINUX, "x86_64-linux-gnu.2.17", LIBRARY, "linux/libamdhip64.so"),
        ("win_amd64", "x86_64-windows-gnu", "aimdo_rocm/aimdo_rocm.dll", "windows/amdhip64.dll"),
    ],
)
def test_linked_vendor_library_is_caught(checker, tmp_path, platform, target, name, runtime):
    source = "int hipInit(unsigned); int aimdo_abi_version(void) { return hipInit(0); }"
    library = compiled(tmp_path, source, TOOLS / f"fake_driver/rocm-{runtime}", target=target)
    assert f"it links {runtime.split('/')[1]}" in faults(
        checker, tmp_path, {name: library}, platform
    )


def test_workflow_passes_actionlint():
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    assert subprocess.run([TOOLS / "actionlint/bin/actionlint", *workflows]).returncode == 0


@pytest.mark.parametrize(
    ("system", "builds"),
    [
        ("linux", ["cp312-manylinux_x86_64", "cp312-manylinux_aarch64"]),
        ("windows", ["cp312-win_amd64", "cp312-win_arm64"]),
    ],
)
@pytest.mark.parametrize("plugin", ["cuda", "rocm", "sim"])
def test_cibuildwheel_would_build_one_wheel_a_platform(plugin, system, builds):
    command = [sys.executable, "-m", "cibuildwheel", f"packages/aimdo-{plugin}"]
    command += ["--config-file", "ci/cibuildwheel.toml", "--platform", system]
    listed = subprocess.check_output([*command, "--print-build-identifiers"], cwd=ROOT, text=True)
    assert listed.split() == builds
