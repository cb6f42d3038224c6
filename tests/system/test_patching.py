"""The one owner of our patches to other libraries."""

import inspect
import pkgutil
import sys
from types import SimpleNamespace

import pytest

from aimdo_core.base import errors, patching
from aimdo_core.base.patching import Patch
from support.models import run_python

pytestmark = [pytest.mark.tooling, pytest.mark.filterwarnings("error")]

SOURCE = """
class Base:
    def method(self): return ""
class Thing(Base):
    @classmethod
    def of_class(cls): return cls.__name__
    @staticmethod
    def static(): return ""
def function(): return ""
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """`a_library.part`, which nothing has imported yet."""
    (tmp_path / "a_library").mkdir()
    (tmp_path / "a_library/__init__.py").touch()
    (tmp_path / "a_library/part.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(errors, "_said", {})
    made = []

    def patch(name, letter="a", **options):
        made.append(Patch(f"a_library.{name}", lambda stock, *a: stock(*a) + letter, **options))
        patching.install(made[-1:])
        return made[-1]

    yield SimpleNamespace(patch=patch, load=lambda: pkgutil.resolve_name("a_library.part"))
    patching.remove(made)
    for name in ("a_library", "a_library.part"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
def test_patch_waits_for_its_module_goes_on_once_and_comes_off(library, name):
    patch = library.patch(f"part:Thing.{name}")
    assert "a_library" not in sys.modules
    assert patch not in patching.installed()
    thing, stock = library.load().Thing(), "Thing" * (name == "of_class")
    patching.install([patch])
    assert getattr(thing, name)() == f"{stock}a"
    assert patch in patching.installed()
    patching.remove([patch])
    assert getattr(thing, name)() == stock
    assert not hasattr(getattr(thing, name), "__wrapped__")
    assert "method" not in vars(type(thing))
    assert patch not in patching.installed()


def test_patch_waits_for_the_end_of_an_import_that_has_begun(library, tmp_path, monkeypatch):
    """As under `aimdo run`, when the library's module is the first to import torch."""
    monkeypatch.setitem(sys.modules, "a_trigger", library)
    trigger = "import a_trigger; a_trigger.patch('part:function')"
    (tmp_path / "a_library/part.py").write_text(trigger + SOURCE)
    assert library.load().function() == "a"


def test_class_that_has_only_new_still_takes_its_arguments():
    kind = type("Number", (int,), {})
    patch = Patch(":__init__", lambda stock, *given: stock(*given), owner=kind)
    patching.install([patch])
    assert (kind(3), patch in patching.installed()) == (3, True)
    patching.remove([patch])
    assert "__init__" not in vars(kind)


def test_immutable_class_is_left_alone():
    patching.install([patch := Patch("builtins:int.bit_length", patching.skip)])
    assert patch not in patching.installed()


def test_patch_that_is_removed_while_it_waits_never_goes_on(library):
    patching.remove([library.patch("part:function")])
    assert library.load().function() == ""


def test_patches_nest_unless_the_first_is_exclusive(library):
    first, _ = (library.patch("part:function", letter) for letter in "ab")
    library.patch("part:Thing.static", "a", exclusive=True)
    library.patch("part:Thing.static", "b")
    part = library.load()
    assert (part.function(), part.Thing.static()) == ("ab", "a")
    patching.remove([first])
    assert part.function() == "b"


def test_patch_goes_on_again_if_it_was_lost_but_not_if_it_was_wrapped(library):
    part = library.load()
    stock, patch = part.function, library.patch("part:function")
    part.function = lambda ours=part.function: ours() + "x"
    patching.install([patch])
    assert part.function() == "ax"
    part.function = stock
    patching.install([patch])
    assert part.function() == "a"


@pytest.mark.parametrize("name", ["part:gone", "part:Gone.method", "gone:function"])
def test_missing_target_is_reported_once_if_it_is_required(library, name):
    library.patch(name)
    library.load()
    assert errors.warnings_given() == []
    patching.install([library.patch(name, required="results change: update aimdo")])
    expected = f"a_library.{name} is missing, so results change: update aimdo"
    assert errors.warnings_given() == [expected]


def put_all_on_and_take_them_off():
    from aimdo_core.integrations import writers
    from aimdo_core.loading import offload, redirecting

    def held(patch):
        owner, name = patch.target.replace(":", ".").rsplit(".", 1)
        return inspect.getattr_static(pkgutil.resolve_name(owner), name, None)

    lasting = [*offload.PATCHES, *writers.PATCHES]
    before = {patch.target: held(patch) for patch in lasting}
    patching.install(lasting)
    assert errors.warnings_given() == []
    absent = {patch.target for patch in lasting if held(patch) is before[patch.target]}
    of_other_versions = {"torch.cuda:CUDAGraph.capture_end_pre", "safetensors.torch:_tobytes"}
    assert absent <= of_other_versions
    redirecting.redirect(compress=False)
    everything = patching.installed()
    assert len(everything) > len(lasting)
    patching.remove(everything)
    assert patching.installed() == []
    assert {patch.target: held(patch) for patch in lasting} == before
    functions = [getattr(held(each), "__func__", held(each)) for each in everything]
    assert [
        each for each in functions if patching.__file__ in str(getattr(each, "__code__", ""))
    ] == []


def test_every_patch_finds_its_target_and_leaves_the_original_when_it_is_removed():
    script = f"import runpy; runpy.run_path({__file__!r})['put_all_on_and_take_them_off']()"
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
