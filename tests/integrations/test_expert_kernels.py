"""The Triton kernels of the cache for experts, as far as they can be tried without a GPU."""

import pytest

from support.models import run_python

pytestmark = pytest.mark.tooling

PRELUDE = """if True:
        import random, re, aimdo, torch, triton
        from triton.backends.compiler import GPUTarget
        from aimdo_core.device.registry import open_device
        from aimdo_core.experts import choosing, kernels, reference
        from aimdo_core.experts.table import Entries, Request, Table
        device = open_device(aimdo.backend(), None)
        ours = kernels.Kernels(device)
        launchers = [ours.plan_listed, ours.plan_grouped, ours.gather_rows, ours.unpack_rows]
        launchers += [ours.send_guesses, ours.plan_unchecked]
"""


def run(script, **environment):
    result = run_python("-c", PRELUDE + script, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_kernels_keep_the_same_table_as_the_reference_in_tritons_interpreter():
    script = """
        ours.check_indices = True
        choosing.check(ours)
        chance, both = random.Random(0), (ours, reference.Kernels(device))
        traffic = torch.zeros(2, 2, dtype=torch.int64)
        tables = [Table(range(0, 36 * 64, 64), 4096, 64, each) for each in traffic]
        for step in range(150):
            slots, first = chance.choice([0, 5, 14, 36]), 12 * chance.randrange(3)
            values = chance.choices(range(12), range(1, 13), k=chance.choice([1, 3, 8, 64]))
            values, grouped = torch.tensor(values), chance.random() < 0.3
            values = values.bincount(minlength=12).cumsum(0) if grouped else values
            host = chance.choice([0, 1 << 40, -1 << 40])
            for each, table in zip(both, tables):
                entries = Entries(table, first, 12, 48)
                if step % 15 == 0:
                    table.use_slots_below(slots * 64)
                if step % 11 == 0:
                    entries.forget()
                each.plan(entries, Request(values.int(), grouped), host, 1 << 41, 0)
            for name in ("slot_of", "owners", "steps", "traffic", "heat"):
                torch.testing.assert_close(*(getattr(each, name) for each in tables), msg=name)
            tables[1].heat.copy_(tables[0].heat)  # or rounding would decide a tie one day
        print(0.3 < traffic[0, 1] / traffic[0, 0] < 0.9)
    """
    assert run(script, TRITON_INTERPRET="1") == ["tensor(True)"]


@pytest.mark.slow
def test_kernels_compile_for_amd_and_nvidia_and_gather_in_wide_words(tmp_path):
    script = """
        amd = [("hip", name, "hsaco") for name in ("gfx1030", "gfx1100", "gfx1151", "gfx1201")]
        for vendor, name, binary in [*amd, ("cuda", 86, "cubin")]:
            for each in launchers:
                params = each.kernel.params
                types = {p.name: "constexpr" if p.is_constexpr else p.annotation for p in params}
                constants = dict(zip([p.name for p in params if p.is_constexpr], each.constants))
                source = triton.compiler.ASTSource(each.kernel, types, constants)
                built = triton.compile(source, GPUTarget(vendor, name, 32), each.options)
                assert built.asm[binary][1:4] == b"ELF" and built.metadata.shared <= 32768
                if each is ours.gather_rows:
                    code = built.asm["ptx" if vendor == "cuda" else "amdgcn"]
                    print(name, len(re.findall(r"ld.global.v4.b32|load_(b128|dwordx4)", code)))
    """
    names = ["gfx1030", "gfx1100", "gfx1151", "gfx1201", "86"]
    assert run(script, TRITON_CACHE_DIR=str(tmp_path)) == [f"{name} 8" for name in names]


def test_direct_launch_passes_what_tritons_own_does(tmp_path):
    """That call is private to Triton, so a new version may change it."""
    script = """
        from unittest.mock import MagicMock
        driver = MagicMock()
        driver.get_current_target.return_value = GPUTarget("cuda", 86, 32)
        driver.get_current_device.return_value = 0
        driver.get_current_stream.return_value = 77
        driver.utils.get_device_properties.return_value = {"max_shared_mem": 0}
        driver.utils.load_binary.return_value = ("module", "function", 32, 0, 1024)
        triton.runtime.driver.set_active(driver)
        for _ in range(2):
            ours.gather_rows(3, 1, 77, 1 << 20, 1, 16, 1 << 41, 0, 0, 0, 0)
        own, direct = (call.args for call in driver.launcher_cls.return_value.call_args_list)
        assert direct == (*own[:6], None, None, None, *own[9:]), (direct, own)
        print(*driver.launcher_cls.call_args.args[0].signature.values())
    """
    assert run(script, TRITON_CACHE_DIR=str(tmp_path)) == ["i64 i32 i64 i64 i64 i64 i64 i32"]


def test_direct_launch_passes_what_tritons_launcher_would_to_its_c_function():
    script = """
        import importlib, inspect
        from aimdo_core.torch_compat.internals import kernel_on
        class Built:
            function, packed_metadata = 5, (4, 1, 0)
        for vendor, name in (("nvidia", "CudaLauncher"), ("amd", "HIPLauncher")):
            kind = getattr(importlib.import_module(f"triton.backends.{vendor}.driver"), name)
            built, calls = Built(), []
            built.run = object.__new__(kind)
            names = re.findall(r"self[.](\\w+) =", inspect.getsource(kind.__init__))
            vars(built.run).update(dict.fromkeys(names, 0), launch=lambda *a: calls.append(a))
            built.run(3, 2, 1, 77, 5, (4, 1, 0), None, None, None, 10, 20)
            direct = kernel_on(built, 3, 2, 77)
            direct(10, 20)
            print(len(calls), calls[0] == calls[1], direct.func is built.run.launch)
    """
    assert run(script) == ["2 True True"] * 2
