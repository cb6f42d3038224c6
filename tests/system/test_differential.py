"""Random sequences of what users do, on a plain model and an offloaded one. Every bit must agree.

These variables make it longer, or narrow it down:

    DIFFERENTIAL_SEEDS    how many seeds, or "first:end". Each is a test, so xdist spreads them.
    DIFFERENTIAL_STEPS    how many operations a seed has.
    DIFFERENTIAL_SECONDS  each test goes on to further seeds for this long.
    DIFFERENTIAL_ONLY     the operations to use, with commas. support/user_operations.py has them.
    DIFFERENTIAL_WITHOUT  the operations to leave out.

Activations spill only if the test has the card to itself, so on a GPU run it without xdist too.
"""

import gc
import itertools
import os
import random
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import aimdo
from support.models import save
from support.user_operations import (
    LIMITS,
    OPERATIONS,
    Dice,
    Net,
    OffloadedWorld,
    PlainWorld,
    Subject,
    run,
    run_long,
)


def names_in(variable):
    names = set(filter(None, os.getenv(variable, "").split(",")))
    assert names <= set(OPERATIONS), f"{variable} may name only {', '.join(OPERATIONS)}"
    return names


SEEDS = range(*map(int, os.getenv("DIFFERENTIAL_SEEDS", "8").split(":")))
STEPS = int(os.getenv("DIFFERENTIAL_STEPS", "30"))
SECONDS = float(os.getenv("DIFFERENTIAL_SECONDS", "0"))
CHOSEN = (names_in("DIFFERENTIAL_ONLY") or set(OPERATIONS)) - names_in("DIFFERENTIAL_WITHOUT")
ORIGINS = ["RAM", "a checkpoint", "packed", "a cast"]
SHORTENING_SECONDS = 15
BITS = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Script:
    origin: str
    tied: bool
    dtype: torch.dtype
    limit: str | None
    # Reading every weight changes what is resident, which could hide a fault. So some look seldom.
    look_every: int
    # Each is an operation and a seed of its own, so that any can be left out.
    steps: tuple[tuple[str, int], ...]


def script_for(seed, length=STEPS, operations=CHOSEN):
    dice, names = random.Random(seed), sorted(operations)
    origin = ORIGINS[seed % len(ORIGINS)]
    packed = origin == "packed"
    # A seed favours some operations, so that those meet each other often.
    favours = {name: dice.choice([1, 1, 4]) for name in OPERATIONS}
    frequencies = [OPERATIONS[name][1] * favours[name] for name in names]
    return Script(
        origin=origin,
        tied=dice.random() < 0.5,
        dtype=torch.bfloat16 if packed or dice.random() < 0.25 else torch.float32,
        limit=LIMITS[0] if packed else dice.choice(LIMITS),
        look_every=dice.choice([1, 4, 16]),
        steps=tuple((n, dice.getrandbits(32)) for n in dice.choices(names, frequencies, k=length)),
    )


def difference(got, want):
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        got, want = ("a tensor" if isinstance(x, torch.Tensor) else x for x in (got, want))
        return None if got == want else f"is {got}, and not {want}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype} {got.shape}, and not {want.dtype} {want.shape}"
    got, want = (tensor.detach().cpu().view(BITS[want.element_size()]) for tensor in (got, want))
    if torch.equal(got, want):
        return None
    return f"differs in {int((got != want).sum())} of {want.numel()} elements"


def first_difference(got, want):
    for (name, value), (wanted_name, wanted) in itertools.zip_longest(
        got, want, fillvalue=("nothing", None)
    ):
        if name != wanted_name:
            return f"there is {name} in place of {wanted_name}"
        if found := difference(value, wanted):
            return f"{name} {found}"
    return None


def open_world(kind, script, card, folder):
    model, file = Net(script.tied, script.dtype), Path(tempfile.mkdtemp(dir=folder), "model")
    world = kind(card, compress=script.origin == "packed", file=file)
    world.limit(script.limit)
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    if script.origin == "a cast":
        stored = torch.float32 if script.dtype == torch.bfloat16 else torch.bfloat16
        for name, parameter in model.named_parameters():
            tensors[name] = parameter.data.to(stored)
            parameter.data.copy_(tensors[name])
    if is_on_file := script.origin in ("a checkpoint", "a cast"):
        save(tensors, file)
    start = world.fill if is_on_file else world.place
    world.add(Subject(start(model), script.dtype))
    return world


def take_step(world, operation, dice):
    subject = dice.pick({f"model {n}": subject for n, subject in enumerate(world.subjects)})
    outputs = operation(world, subject, dice) or []
    return [(f"output {n}", output) for n, output in enumerate(outputs)]


def compare(script, plain, tested, log):
    for number, (name, seed) in enumerate(script.steps, 1):
        operation, dice = OPERATIONS[name][0], Dice(seed)
        want = take_step(plain, operation, dice)
        log.append(f"{number:4} {name}: {', '.join(dice.picked)}")
        assert all(output.isfinite().all() for _, output in want), "NaNs would hide differences"
        try:
            found = first_difference(take_step(tested, operation, Dice(seed)), want)
            if not found and number % script.look_every == 0:
                found = first_difference(tested.everything(), plain.everything())
        except Exception:
            return traceback.format_exc(limit=-6)
        if found:
            return found
    try:
        return first_difference(last_look(tested), last_look(plain))
    except Exception:
        return traceback.format_exc(limit=-6)


def last_look(world):
    for index, subject in enumerate(world.subjects):
        yield f"model {index}: a last pass", run(world, subject, Dice(0))[0]
    yield from world.everything()


def play(script, kind, card, folder):
    """What went wrong, if anything, and the steps up to there. As text, which keeps no model."""
    gc.collect()
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
        worlds, log = [open_world(each, script, card, own) for each in (PlainWorld, kind)], []
        return compare(script, *worlds, log), log


def shortened(script, *arguments):
    """Leaves out the steps that the failure does not need."""
    deadline, size = time.monotonic() + SHORTENING_SECONDS, len(script.steps)
    while size := size // 2:
        for start in reversed(range(0, len(script.steps), size)):
            shorter = replace(script, steps=script.steps[:start] + script.steps[start + size :])
            if time.monotonic() < deadline and play(shorter, *arguments)[0]:
                script = shorter
    return script


def check(seed, script, *arguments):
    found, log = play(script, *arguments)
    if found:
        script = replace(script, steps=script.steps[: len(log)])
        short_found, short_log = play(shortened(script, *arguments), *arguments)
        lines = [
            f"seed {seed}: {found}",
            f"Repeat it with DIFFERENTIAL_SEEDS={seed}:{seed + 1} and the same other variables.",
            f"From {script.origin}, {script.dtype}, tied={script.tied}, limit {script.limit}:",
            *log,
            f"Shortened: {short_found or 'it did not fail again'}",
            *short_log,
        ]
        pytest.fail("\n".join(lines), pytrace=False)


@pytest.mark.timeout(300 + SECONDS + STEPS)
@pytest.mark.parametrize("first_seed", SEEDS)
def test_any_sequence_gives_the_plain_models_bits(card, tmp_path, first_seed, record_property):
    deadline = time.monotonic() + SECONDS
    for count, seed in enumerate(itertools.count(first_seed, len(SEEDS)), 1):
        check(seed, script_for(seed), OffloadedWorld, card, tmp_path)
        if time.monotonic() >= deadline:
            record_property("seeds", count)
            break


@pytest.mark.parametrize("seed", range(len(ORIGINS)), ids=ORIGINS)
def test_models_stream_from_where_the_script_says(card, tmp_path, seed):
    script = replace(script_for(seed), tied=False, limit=LIMITS[0])
    world = open_world(OffloadedWorld, script, card, tmp_path)
    for _ in range(2):
        before = aimdo.stats().uploaded_bytes
        run(world, world.subjects[0], Dice(0))
    assert aimdo.stats().uploaded_bytes > before
    is_widened = script.origin == "a cast" and script.dtype == torch.float32
    assert (aimdo.stats().saved_bytes > 0) == (script.origin == "packed" or is_widened)


@pytest.mark.spills
@pytest.mark.parametrize("seed", range(len(ORIGINS)), ids=ORIGINS)
def test_long_pass_spills(card, tmp_path, seed):
    if not card.can_be_crowded:
        pytest.skip("other workers share the GPU")
    world = open_world(OffloadedWorld, script_for(seed), card, tmp_path)
    run_long(world, world.subjects[0], Dice(seed))
    assert aimdo.stats().verdict == "spill"


def test_every_operation_agrees_between_two_plain_models(card, tmp_path):
    """Or a failure above might be the harness's, or a kernel's that is not deterministic."""
    steps = tuple((name, seed) for seed, name in enumerate(OPERATIONS))
    script = replace(script_for(0), steps=steps, look_every=8)
    check(0, script, PlainWorld, card, tmp_path)


def test_one_wrong_bit_is_found_and_traced_to_its_step(card, tmp_path):
    class FaultyWorld(PlainWorld):
        def take_back(self, model):
            model.cpu().table.weight.data.view(torch.int16)[7, 7] ^= 1

    steps = (("run", 1), ("edit_data", 2), ("restore", 3), ("run", 4))
    script = replace(script_for(0), steps=steps, look_every=4)
    with pytest.raises(pytest.fail.Exception, match=r"Shortened: .* in 1 of .*\n +1 restore: .*$"):
        check(0, script, FaultyWorld, card, tmp_path)
