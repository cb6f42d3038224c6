"""Builds the core with a sanitizer or for coverage, and links the programs beside this file.

As a script, it makes an installed plugin count coverage: python build.py FOLDER sim|cuda|rocm
"""

import importlib
import platform
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
CORE, SIM = (HERE.parents[1] / f"packages/aimdo-{name}/native" for name in ("core", "sim"))
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
FLAVOURS = {
    "thread": ["-fsanitize=thread"],
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    # Inlining would count one branch several times.
    "coverage": ["--coverage", "-fprofile-update=atomic", "-O0", "-fPIC", "-fvisibility=hidden"],
}


def run(*command):
    subprocess.run(command, check=True)


def sources_in(folder, system="linux"):
    foreign = {"linux", "windows"} - {system}
    return sorted(source for source in folder.rglob("*.c") if source.parent.name not in foreign)


class Build:
    def __init__(self, flavour, folder):
        self.folder = folder
        self.flags = ["-std=c11", "-O1", "-g", f"-I{CORE}", f"-I{SIM}", *FLAVOURS[flavour]]
        folder.mkdir(parents=True, exist_ok=True)
        sources = [*sources_in(CORE), *sources_in(SIM)]
        self.objects = {source: self.compile(source) for source in sources}

    def compile(self, source, *flags):
        output = self.folder / f"{source.parent.name}-{source.stem}.o"
        if not output.exists():
            run("cc", *self.flags, *flags, "-c", source, "-o", output)
        return output

    def link(self, output, *inputs):
        run("cc", *self.flags, *inputs, "-o", output, "-pthread", "-ldl")

    def _failing(self, source):
        """The same object, with its allocations and file accesses going through the sweep's."""
        names = re.findall(r"failing_(\w+)\(", (HERE / "sweep/sabotage.h").read_text())
        output = self.folder / f"failing-{source.stem}.o"
        renames = (f"--redefine-sym={name}=failing_{name}" for name in names)
        run("objcopy", *renames, self.objects[source], output)
        return output

    def program(self, name, mutant=None):
        """Returns the command that starts it. A `mutant` is an edit to the core."""
        objects, output = dict(self.objects), self.folder / name
        if mutant:
            output = self.folder / f"{name}-{mutant.library_name}"
            text = (CORE / mutant.file).read_text()
            assert mutant.old in text
            edited = output.with_suffix(".c")
            edited.write_text(text.replace(mutant.old, mutant.new))
            objects[CORE / mutant.file] = self.compile(edited)
        if not output.exists():
            if name == "sweep":
                portable = (each for each in sources_in(CORE) if each.parent.name != "linux")
                objects |= {each: self._failing(each) for each in portable}
            text = "".join(header.read_text() for header in HERE.glob(f"{name}/*.h"))
            wraps = (f"-Wl,--wrap={each}" for each in re.findall(r"STANDS_FOR\((os_\w+)", text))
            sources = HERE / "check.c", *HERE.glob(f"{name}/*.c")
            own = (self.compile(each, *WARNINGS) for each in sources)
            self.link(output, *own, *objects.values(), *wraps)
        # Older sanitizer runtimes crash under newer kernels' address randomisation.
        return ["setarch", platform.machine(), "-R", output]


if __name__ == "__main__":
    build, vendor = Build("coverage", Path(sys.argv[1]).absolute()), sys.argv[2]
    native = CORE.parents[1] / f"aimdo-{vendor}/native"
    core = [each for source, each in build.objects.items() if CORE in source.parents]
    table = map(build.compile, sources_in(native))
    library = importlib.import_module(f"aimdo_{vendor}").plugin._library_path
    build.link(library, "-shared", "-Wl,--exclude-libs,ALL", *core, *table)
