"""`aimdo run`, as a stand-in for `python`."""

import py_compile
import shutil
import signal
import subprocess
import sys

import pytest

from support.models import run_python

pytestmark = pytest.mark.no_fake_driver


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
    assert (result.returncode, result.stdout, result.stderr) == (7, expected.stdout, "")


def test_ram_limit_is_the_setting(run):
    text = "from aimdo_core.device import registry; print(registry._chosen)"
    assert run(text, "--ram-limit", "1KiB", "program.py").stdout == "{'ram_limit': 1024}\n"
    assert "ram_limit='50%'" in run(text, "--ram-limit", "50%", "program.py").stderr


def test_failure_has_its_traceback_and_still_a_report(run, tmp_path):
    result = run(
        "import os; os.chdir('..'); raise KeyError('theirs')", "--report=r.html", "program.py"
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "KeyError: 'theirs'")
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
    assert "47.weight" in (tmp_path / "r.html").read_text("utf-8")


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
        theirs.stderr,
    )
    assert (tmp_path / "ours.txt").read_text() == (tmp_path / "theirs.txt").read_text()


def test_syntax_error_is_shown_as_python_shows_it(run):
    assert run("def (", "program.py").stderr == run_python("program.py").stderr
