"""Installing as users do: outside the checkout, into an environment that has only torch."""

import os
import re
import shutil
import subprocess
import zipfile

import pytest

from aimdo_core import VERSION

from .places import DIST, ROOT, TOOLS, wheel

pytestmark = pytest.mark.toolchains

ROCM_NIGHTLY = "__version__ = '2.16.0a0+gitabc'\ncuda = None\nhip = '7.17.1'"
CUDA_RELEASE = "__version__ = '2.13.0+cu130'\ncuda = '13.0'\nhip = None"
ASK = """if True:
    import aimdo
    try:
        print(aimdo.backend().name)
    except aimdo.AimdoError as error:
        print(error)
"""


class Environment:
    def __init__(self, folder):
        # Messages hold paths, so this one needs quoting.
        self.folder, self.untouched = folder / "my modèls", folder / "untouched"
        self.variables = {
            k: v for k, v in os.environ.items() if not re.match("AIMDO_|PYTHONPATH", k)
        }
        self.variables["PATH"] = f"{self.folder}/env/bin:{os.environ['PATH']}"
        # Every build has one version, so a shared cache would supply an earlier run's wheels.
        for installer in ("PIP", "UV"):
            self.variables[f"{installer}_CACHE_DIR"] = str(self.folder / "cache" / installer)
        self.folder.mkdir()
        self.run(f"{TOOLS}/py310/bin/python -m venv --system-site-packages env")
        shutil.copytree(DIST, self.folder / "dist")
        shutil.copytree(self.folder, self.untouched, symlinks=True)

    def reset(self):
        """Much quicker than making another. It stays where it is, since its scripts name that."""
        shutil.rmtree(self.folder)
        shutil.copytree(self.untouched, self.folder, symlinks=True)

    def run(self, command, **variables):
        result = subprocess.run(
            command,
            shell=True,
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def install(self, extras):
        self.run(f'pip install --no-index --find-links dist "aimdo[{extras}]"')

    def backend(self, torch_version=None):
        """Its name or the complaint, with torch's version file standing in for a GPU build."""
        (self.folder / "ask.py").write_text(ASK)
        shutil.rmtree(self.folder / "stand-in", ignore_errors=True)
        if torch_version:
            (torch := self.folder / "stand-in/torch").mkdir(parents=True)
            (torch / "__init__.py").touch()
            (torch / "version.py").write_text(torch_version)
        return self.run("python ask.py", PYTHONPATH="stand-in")

    def follow(self, complaint):
        self.run(complaint.rpartition("run: ")[2])

    def runs_the_main_job(self, backend):
        variables = {"AIMDO_BACKEND": backend}
        if backend != "sim":
            variables["FAKE_DRIVER"] = str(TOOLS / f"fake_driver/{backend}-linux")
            # The simulator's controls come from the checkout; the rest is installed.
            controls = self.folder / "controls"
            shutil.copytree(ROOT / "packages/aimdo-sim/src", controls, dirs_exist_ok=True)
            variables["PYTHONPATH"] = f"{ROOT}/tests/fake_driver/site:{controls}"
        output = self.run("aimdo demo", **variables)
        device = {"cuda": "GeForce", "rocm": "Radeon", "sim": "the simulator"}[backend]
        return device in output and "bit-identical" in output


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("install"))


@pytest.fixture
def clean(environment):
    environment.reset()
    return environment


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's packages, committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages")
    shutil.copy(ROOT / ".gitignore", folder)
    commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm all"
    subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=folder, check=True)
    return folder


def copy_wheel(source, target, old, new):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as copy:
        for name in original.namelist():
            contents = original.read(name).replace(old.encode(), new.encode())
            copy.writestr(name.replace(old, new), contents)


def documented_command(marker, vendor):
    """The docs' command that holds `marker`, for that vendor."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/support.md").read_text(), re.DOTALL)
    commands = "".join(blocks).replace("\\\n", "").splitlines()
    (command,) = [command for command in commands if marker in command and vendor in command]
    return command


@pytest.mark.parametrize("backend", ["rocm", "cuda", "sim"])
def test_from_wheels(clean, backend):
    clean.install(backend)
    assert clean.runs_the_main_job(backend)


def test_from_sdists(clean):
    clean.run("pip install dist/aimdo-*.tar.gz dist/aimdo_core-*.tar.gz dist/aimdo_rocm-*.tar.gz")
    assert clean.runs_the_main_job("rocm")
    clean.follow(clean.backend(CUDA_RELEASE))
    assert clean.runs_the_main_job("cuda")


def test_from_git(clean, repository):
    clean.run(documented_command("git+", "rocm"), URL=repository.as_uri())
    assert clean.runs_the_main_job("rocm")
    clean.follow(clean.backend(CUDA_RELEASE))
    assert clean.backend(CUDA_RELEASE) == "cuda"


def test_from_a_checkout(clean, repository):
    shutil.copytree(repository / "packages", clean.folder / "packages")
    clean.run(documented_command("./packages/aimdo-core", "rocm"))
    assert clean.backend(ROCM_NIGHTLY) == "rocm"
    clean.follow(clean.backend(CUDA_RELEASE))
    assert clean.backend(CUDA_RELEASE) == "cuda"


@pytest.mark.parametrize("marker", ["./packages/aimdo-core", "git+", "--find-links"])
def test_documented_commands_differ_only_in_the_vendor(marker):
    assert documented_command(marker, "cuda") == documented_command(marker, "rocm").replace(
        "rocm", "cuda"
    )


def test_each_complaint_names_the_command_that_mends_it(clean):
    clean.run("pip install --no-index --find-links dist aimdo")
    none = clean.backend(CUDA_RELEASE)
    assert "aimdo-cuda is not installed. " in none
    clean.follow(none)
    wrong = clean.backend(ROCM_NIGHTLY)
    assert "aimdo-rocm is not installed (only cuda)" in wrong
    clean.follow(wrong)
    assert (clean.backend(ROCM_NIGHTLY), clean.backend(CUDA_RELEASE)) == ("rocm", "cuda")

    cpu_only = clean.backend()
    assert "is built for no GPU" in cpu_only
    assert "set AIMDO_BACKEND=sim" in cpu_only
    clean.follow(cpu_only)
    assert clean.run("python ask.py", AIMDO_BACKEND="sim") == "sim"


def test_uv_users_are_given_a_uv_command(clean):
    clean.run("uv pip install --python env/bin/python --no-index --find-links dist aimdo")
    complaint = clean.backend(ROCM_NIGHTLY)
    assert "run: uv pip install" in complaint
    clean.follow(complaint)
    assert clean.backend(ROCM_NIGHTLY) == "rocm"


def test_plugin_of_another_version_is_rejected_and_replaced(clean):
    clean.run("pip install --no-index --find-links dist dist/aimdo-*.whl")
    ours = wheel("aimdo_rocm", "manylinux_2_17_x86_64")
    copy_wheel(ours, clean.folder / ours.name.replace(VERSION, "9"), VERSION, "9")
    clean.run("pip install --no-index --no-deps aimdo_rocm-9-*.whl")
    complaint = clean.backend(ROCM_NIGHTLY)
    assert f"version 9, but aimdo is {VERSION}" in complaint
    assert "rocm 9, rejected" in clean.run("! aimdo doctor")
    clean.follow(complaint)
    assert clean.backend(ROCM_NIGHTLY) == "rocm"


@pytest.mark.parametrize("install", ["pip install", "uv pip install --python env/bin/python"])
def test_core_of_an_earlier_build_is_replaced_with_the_rest(clean, install):
    """As when a plugin is added from wheels that were rebuilt meanwhile."""
    core = wheel("aimdo_core", "any")
    copy_wheel(core, clean.folder / "dist" / core.name, "ABI_VERSION = ", "ABI_VERSION = -")
    clean.run(f"{install} --no-index --find-links dist aimdo[sim]")
    shutil.copy(core, clean.folder / "dist")
    clean.follow(clean.backend(ROCM_NIGHTLY))
    complaint = clean.backend(ROCM_NIGHTLY)
    assert "but aimdo needs ABI -" in complaint
    assert f"aimdo-sim=={VERSION}" in complaint
    clean.follow(complaint)
    assert clean.backend(ROCM_NIGHTLY) == "rocm"


def test_editable_installation_stays_editable(clean, repository):
    packages = shutil.copytree(repository / "packages", clean.folder / "packages")
    clean.run("pip install -e packages/aimdo-core -e packages/aimdo-rocm -e packages/aimdo")
    (library,) = packages.glob("aimdo-rocm/src/**/*.so")
    library.unlink()
    clean.follow(clean.backend(ROCM_NIGHTLY))
    assert clean.backend(ROCM_NIGHTLY) == "rocm"
    place = clean.run("python -c 'import aimdo_core; print(aimdo_core.__file__)'")
    assert place.startswith(str(packages))


def test_readme_gives_the_command_for_a_checkout():
    assert documented_command("./packages/aimdo-core", "cuda") in (ROOT / "README.md").read_text()
