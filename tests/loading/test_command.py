"""`aimdo run`, as a stand-in for `python`."""

import os
import py_compile
import re
import shutil
import signal
import subprocess
import sys
import time
import venv

import pytest

from support.commands import AIMDO_RUN, LIMITS, NOTHING, SHOW_LIMITS, environment, start
from support.models import run_python

pytestmark = [pytest.mark.no_fake_driver, pytest.mark.slow]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(text, *arguments):
        (tmp_path / "program.py").write_text(text)
        return run_python("-m", "aimdo", "run", *arguments)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"], ["--", "program.py"]])
def test_program_sees_what_python_would_give_it(run, tmp_path, program):
    (tmp_path / "neighbour.py").write_text("")
    text = "import sys, neighbour; print(__name__, sys.argv, 'torch' in sys.modules); sys.exit(7)"
    theirs = ["--report", "x", "-m", "--", "-h", "--v", "--compress", "a b"]
    result = run(text, "--vram-limit", "50%", *program, *theirs)
    expected = run_python(*(each for each in program if each != "--"), *theirs)
    assert (result.returncode, result.stdout, result.stderr) == (7, expected.stdout, NOTHING)


def test_ram_limit_is_the_setting(run):
    text = "from aimdo_core.device import registry; print(registry._chosen)"
    assert run(text, "--ram-limit", "1KiB", "program.py").stdout == "{'ram_limit': 1024}\n"
    assert "ram_limit='50%'" in run(text, "--ram-limit", "50%", "program.py").stderr


def test_failure_has_its_traceback_and_still_a_report(run, tmp_path):
    result = run(
        "import os; os.chdir('..'); raise KeyError('theirs')", "--report=r.html", "program.py"
    )
    assert result.returncode == 1
    assert result.stderr.endswith(f"KeyError: 'theirs'\n{NOTHING}")
    assert (tmp_path / "r.html").read_text("utf-8").lower().startswith("<!doctype html")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_it_as_it_would_python(tmp_path, number):
    (tmp_path / "wait.py").write_text("print(flush=True); input()")
    command = [sys.executable, "-m", "aimdo", "run", tmp_path / "wait.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts its background jobs with the first ignored.
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, preexec_fn=heed, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["absent.py"], "no script at 'absent.py'"),
        (["-m", "absent.inner"], "no module named 'absent.inner'"),
        (["--vram-limit=-5%", "program.py"], "'-5%' is not a share"),
        (["--report", "absent/r.html", "program.py"], "folder does not exist"),
        (["--report", "program.py", "program.py"], "is not a web page"),
    ],
)
def test_misuse_ends_with_status_2_before_anything_runs(run, arguments, cause):
    result = run("print('ran')", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_each_way_to_move_a_module_offloads_it(run, tmp_path):
    text = """if True:
        import aimdo, torch
        from support.models import MIB, stack
        moves = [
            lambda m: m.cuda(), lambda m: m.cuda(0), lambda m: m.to("cuda"),
            lambda m: m.to(torch.device("cuda:0"), non_blocking=True),
            lambda m: m.to(device="cuda", dtype=torch.float64).float().cpu().cuda(),
        ]
        for move in moves:
            model = stack()
            x = torch.randn(2, 512)
            expected = model(x)
            assert move(model) is model
            found = model(x.to(model[0].weight.device)).cpu()
            assert torch.allclose(found, expected, atol=1e-3)
            assert aimdo.stats(model).weight_bytes == 16 * MIB
            assert aimdo.stats().vram_bytes <= 8 * MIB
        assert model[0].to("cuda").weight._weight.offloaded
        for small in (stack(1)[0].cuda(), stack().to("cpu", torch.float16)):
            assert aimdo.stats(small).weight_bytes == 0
        packed = stack(48).to("cuda", torch.bfloat16)
        assert aimdo.stats(packed).saved_bytes > 0
    """
    result = run(text, "--vram-limit", "8MiB", "--compress", "--report", "r.html", "program.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("aimdo: offloaded Sequential (16.0 MiB) to ") == 1
    assert "nothing was offloaded" not in result.stderr
    assert "47.weight" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize(("option", "choice"), [([], None), (["--no-compress"], False)])
def test_packing_is_as_the_option_says_unless_the_program_has_chosen(run, option, choice):
    text = """if True:
        import aimdo, torch
        layers = [torch.nn.Sequential(torch.nn.Linear(512, 512)) for _ in range(3)]
        models = layers[0].cuda(), aimdo.offload(layers[1]), aimdo.offload(layers[2], compress=True)
        print(*(each.cuda()[0].weight._weight.model.packing.compress for each in models))
    """
    result = run(text, *option, "program.py")
    assert result.stdout == f"{choice} {choice} True\n", result.stderr


SEEN = """if True:
    import atexit, os, pickle, sys
    class State: pass
    log = open(sys.argv[1], "w")
    log.write("left open")
    print(sorted(globals()), __file__, type(__loader__), __spec__ and __spec__.name, __package__)
    print(sys.argv[0], sys.path, type(__builtins__), sys.modules["__main__"].__dict__ is globals())
    atexit.register(lambda: print(len(pickle.dumps(State()))))
    def fail():
        raise KeyError("theirs")
    if sys.argv[2:]:
        fail()
"""


@pytest.mark.parametrize("ending", [[], ["fail"]], ids=["returns", "fails"])
@pytest.mark.parametrize(
    "program", ["app/main.py", "./link.py", "-m app.main", "app", "app.zip", "main.pyc"]
)
def test_program_begins_and_ends_as_under_python(run, tmp_path, program, ending):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("import sys; print(sys.argv[0])")
    for name in ("main.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(SEEN)
    (tmp_path / "link.py").symlink_to("app/main.py")
    shutil.make_archive("app", "zip", "app")
    py_compile.compile("app/main.py", "main.pyc")
    ours = run("", *program.split(), "ours.txt", *ending)
    theirs = run_python(*program.split(), "theirs.txt", *ending)
    assert theirs.returncode == len(ending)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        len(ending),
        theirs.stdout,
        theirs.stderr + NOTHING,
    )
    assert (tmp_path / "ours.txt").read_text() == (tmp_path / "theirs.txt").read_text()


def test_syntax_error_is_shown_as_python_shows_it(run):
    assert run("def (", "program.py").stderr == run_python("program.py").stderr + NOTHING


@pytest.mark.parametrize(
    "arguments",
    ["-I program.py", "-uEm program", "-S -X utf8 -W ignore -- program.py", "-Ic exec(input())"],
)
def test_python_that_ignores_pythonpath_still_takes_part(tmp_path, monkeypatch, arguments):
    text = "import sys; print(sys.argv, sys.path, sys.flags, sorted(globals()))"
    (tmp_path / "program.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    plain = [sys.executable, *arguments.split(), "-x"]
    theirs, ours = (start(*command, input=text) for command in (plain, [*AIMDO_RUN, *plain]))
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout)
    warning, ending = ours.stderr.splitlines()
    assert "only the program's own process" in warning
    assert ending.startswith("aimdo: nothing was offloaded")


def test_flags_of_the_python_that_runs_aimdo_reach_the_script(tmp_path):
    (tmp_path / "program.py").write_text(f"import sys; print(sys.flags.optimize); {SHOW_LIMITS}")
    result = run_python("-IO", "-m", "aimdo", "run", "--ram-limit=1KiB", tmp_path / "program.py")
    assert result.stdout == f"1\n{LIMITS}"


# ---- Commands ----


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    "command",
    [
        "tool",
        "bin/tool",
        "bin/by-env",
        "no-suffix",
        "./start.sh",
        "sh start.sh",
        "python tool.py",
        "python -u -m tool",
        "-c __import__('tool')",
        "env A=B tool",
        "aimdo run tool",
        "nested.sh",
    ],
)
def test_options_reach_whatever_starts_python(tmp_path, monkeypatch, command):
    (tmp_path / "bin").mkdir()
    (tmp_path / "tool").mkdir()  # a checkout has a folder of its command's name
    executable(tmp_path / "bin/tool", f"#!{sys.executable}\n{SHOW_LIMITS}")
    executable(tmp_path / "bin/by-env", f"#!/usr/bin/env python3\n{SHOW_LIMITS}")
    executable(tmp_path / "start.sh", "#!/bin/sh\npython -c pass\ntool\ntrue")
    executable(tmp_path / "nested.sh", "aimdo run start.sh; true")
    for name in ("tool.py", "no-suffix"):
        (tmp_path / name).write_text(SHOW_LIMITS)
    monkeypatch.chdir(tmp_path)
    result = start(*AIMDO_RUN, "--ram-limit=1KiB", *command.split(), PATH=str(tmp_path / "bin"))
    assert (result.returncode, result.stdout, result.stderr) == (0, LIMITS, NOTHING)


@pytest.mark.parametrize("outer", [[], ["env"]], ids=["in place", "as a child"])
def test_inner_run_may_have_a_report_of_its_own(tmp_path, outer):
    inner = [*AIMDO_RUN, "--report", tmp_path / "r.html", "env", sys.executable, "-c", SHOW_LIMITS]
    result = start(*AIMDO_RUN, "--ram-limit=1KiB", *outer, *inner)
    assert (result.returncode, result.stdout, result.stderr) == (0, LIMITS, NOTHING)
    assert (tmp_path / "r.html").is_file()


def test_hard_exit_keeps_its_status_and_the_last_line(run):
    result = run("import os; os._exit(6)", "program.py")
    assert (result.returncode, result.stderr) == (6, NOTHING)


def test_script_that_cannot_be_started_is_misuse(run, tmp_path):
    (tmp_path / "plain.sh").write_text("#!/bin/sh\n")
    executable(tmp_path / "broken", "#!/absent/shell\n")
    for name, cause in {"plain.sh": "is not executable", "broken": "cannot start"}.items():
        result = run("", name)
        assert (result.returncode, cause in result.stderr) == (2, True)


def test_other_environment_is_left_alone_even_if_it_has_aimdo(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    python, paths = tmp_path / "other/bin/python", os.pathsep.join(sys.path)
    text = "import sys; print('aimdo' in sys.modules, sys.path); import aimdo"
    tool, expected = executable(tmp_path / "tool", f"#!{python}\n{text}"), {"PYTHONPATH": paths}
    for command, is_evident in ([tool], 1), ([python, tool], 1), (["env", python, tool], 0):
        result = start(*AIMDO_RUN, *command, **expected)
        assert (result.returncode, result.stdout) == (0, start(tool, **expected).stdout)
        assert result.stderr.count("another environment's Python") == is_evident
        assert result.stderr.endswith(NOTHING)


@pytest.mark.parametrize("ending", ["", "import absent"])
def test_sitecustomize_of_the_users_still_runs(tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(f"print('theirs')\n{ending}")
    result = start(*AIMDO_RUN, "--ram-limit=1KiB", "-c", SHOW_LIMITS, PYTHONPATH=str(tmp_path))
    assert result.stdout.endswith(f"theirs\n{LIMITS}")
    assert result.stderr.count("No module named 'absent'") == (2 if ending else 0)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGKILL"])
def test_signal_reaches_a_command_that_is_not_python(name):
    number, command = signal.Signals[name], [*AIMDO_RUN, "sh", "-c", "echo; read line"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert (process.wait(60), process.stdout.read()) == (-number, b"")


# ---- Processes and their reports ----

FAMILY = """
import multiprocessing, os, subprocess, sys

def work(depth):
    import aimdo
    from support.models import MIB, stack
    global model
    model = stack(depth).cuda()
    assert aimdo.stats(model).weight_bytes == depth * MIB

def wait_for(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start(), process.join()
    assert process.exitcode == 0

if __name__ == "__main__" and sys.argv[1:]:
    from torch.utils.data import DataLoader
    work(3)
    # Not tensors, whose socket's path would be too long in the test's temporary folder.
    assert list(DataLoader([1, 2], None, num_workers=2, multiprocessing_context="fork")) == [1, 2]
elif __name__ == "__main__":
    subprocess.run([sys.executable, __file__, "child"], check=True)
    wait_for("spawn", work, 4)
    wait_for("fork", work, 5)
    wait_for("fork", print)
"""


def test_each_process_that_offloads_says_so_and_has_its_report(run, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    result = run(FAMILY, "--report", "r.html", "program.py")
    assert result.returncode == 0, result.stderr
    said = [line.partition(" to ")[0] for line in result.stderr.splitlines() if "aimdo:" in line]
    assert said == [f"aimdo: offloaded Sequential ({depth}.0 MiB)" for depth in (3, 4, 5)]
    pages = {path.name: path.read_text("utf-8") for path in tmp_path.glob("r*.html")}
    depths = {name: len({*re.findall(r"\d\.weight", page)}) for name, page in pages.items()}
    assert (depths.pop("r.html"), sorted(depths.values())) == (3, [4, 5])
    assert not list(tmp_path.glob("temporary/aimdo*"))


def test_report_shows_a_model_that_the_program_has_deleted(run, tmp_path):
    text = """if True:
        import gc, torch
        from support.models import stack
        model = stack(8).cuda()
        for _ in range(5):
            model(torch.ones(1, 512, device=model[0].weight.device))
        del model
        gc.collect()
    """
    result = run(text, "--vram-limit=6MiB", "--report", "r.html", "program.py")
    assert result.returncode == 0, result.stderr
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "Sequential (no longer offloaded), 8.0 MiB" in page
    assert "MiB streamed" in page
    assert "none yet" not in page


SERVER = """
import os, signal, sys, threading, torch
from support.models import stack

def again(number, frame):
    signal.signal(number, former)
    signal.raise_signal(number)

def chain(number, frame):
    if callable(former):
        former(number, frame)
    sys.exit(3)

assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
if handler := {"again": again, "chain": chain, "hard": lambda *_: os._exit(4)}.get(sys.argv[1]):
    former = signal.signal(signal.SIGTERM, handler)
model = stack(8)
(loader := threading.Thread(target=model.cuda)).start(), loader.join()
x = torch.ones(1, 512, device=model[0].weight.device)
model(x), print(flush=True)
while True:
    model(x)
"""


@pytest.mark.parametrize(
    ("handler", "status"),
    [
        ("none", -signal.SIGTERM),
        pytest.param("again", -signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("chain", 3, marks=pytest.mark.slow),
        pytest.param("hard", 4, marks=pytest.mark.slow),
    ],
)
def test_report_is_written_on_sigterm(tmp_path, handler, status):
    options = ["--vram-limit=6MiB", "--report", tmp_path / "r.html"]
    command = [*AIMDO_RUN, *options, "-c", SERVER, handler]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        process.stdout.readline()
        process.terminate()
        while handler == "none" and process.poll() is None:  # more do not cut the report short
            process.terminate()
            time.sleep(0.002)
        assert process.wait(60) == status
    assert "7.weight" in (tmp_path / "r.html").read_text("utf-8")
