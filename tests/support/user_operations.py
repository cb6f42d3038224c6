"""What users do to a model, for system/test_differential.py. Only public names are used.

Each operation runs once in a world of plain models and once in a world of offloaded ones, with
dice that fall the same way. What it returns must be the same in both.
"""

import copy
import functools
import io
import os
import random
import sys
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import aimdo

from .files import gives_notice, in_shell
from .interrupts import interrupt_at, torchs_modes

WIDTH, HIDDEN, VOCABULARY, BLOCKS = 256, 512, 1024, 4
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The model has about 6 MiB in float32. Under these, all of it streams, or some, or none.
LIMITS = ["2MiB", "4MiB", "6MiB", None]
MOST_MODELS, MOST_KEPT, MOST_OPTIMISERS = 3, 4, 2
CPU = torch.device("cpu")
OPERATIONS = {}


@functools.cache
def noise():
    return torch.randn(2 * VOCABULARY * WIDTH, generator=torch.Generator().manual_seed(0)) / 16


class Dice(random.Random):
    """Notes what it picks, so that a failure can say what was done."""

    def __init__(self, seed):
        super().__init__(seed)
        self.picked = []

    def pick(self, options):
        name = self.choice(list(options))
        self.picked.append(str(name))
        return options[name] if isinstance(options, dict) else name

    def values(self, shape, dtype, device):
        count = torch.Size(shape).numel()
        start = self.randrange(len(noise()) - count)
        return noise()[start : start + count].view(shape).to(dtype, copy=True).to(device)

    def like(self, tensor):
        return self.values(tensor.shape, tensor.dtype, tensor.device)


def linear(dice, inputs, outputs, dtype, device, bias=True):
    layer = nn.Linear(inputs, outputs, bias, device="meta")
    for name, empty in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(dice.values(empty.shape, dtype, device)))
    return layer


class Net(nn.Module):
    def __init__(self, tied, dtype):
        super().__init__()
        dice = Dice(0)
        table = dice.values((VOCABULARY, WIDTH), dtype, CPU)
        self.table = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(
            linear(dice, *sizes, dtype, CPU)
            for sizes in BLOCKS * [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        )
        self.mix = nn.Parameter(dice.values((WIDTH, WIDTH), dtype, CPU))  # in no layer of torch's
        self.register_buffer("shift", dice.values((WIDTH,), dtype, CPU))
        self.head = linear(dice, WIDTH, VOCABULARY, dtype, CPU, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens) + self.shift
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return self.head(torch.tanh(x @ self.mix))


class Adapted(nn.Module):
    def __init__(self, base, down, up):
        super().__init__()
        self.base, self.down, self.up = base, down, up

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@dataclass(eq=False)
class Subject:
    """A model, and what its user knows of it."""

    model: nn.Module
    dtype: torch.dtype
    placed: bool = True  # on the device, or offloaded to it
    has_new_parameters: bool = False


@dataclass
class Kept:
    kind: str
    tensors: dict
    alias_of: Subject | None = None


@dataclass
class PlainWorld:
    card: object
    compress: bool
    file: Path  # that the latest model was read from
    subjects: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    optimisers: list = field(default_factory=list)
    graph: torch.Tensor | None = None

    @property
    def device(self):
        return self.card.device

    def crowded(self, subject, first):
        """A plain model has the whole card."""
        return nullcontext()

    def fill(self, model):
        """From the file, which has its values."""
        return self.place(model)

    def load(self, loader):
        model, *rest = loader()
        return self.place(model), *rest

    def interrupt(self, action, count):
        """A plain model has nothing of aimdo's to interrupt."""

    def place(self, model):
        return model.to(self.device)

    def take_back(self, model):
        model.cpu()

    def limit(self, size):
        """A plain model has none."""

    def device_of(self, subject):
        return self.device if subject.placed else CPU

    def add(self, subject):
        self.subjects = [*self.subjects, subject][-MOST_MODELS:]

    def keep(self, kind, tensors, alias_of=None):
        self.kept = [*self.kept, Kept(kind, tensors, alias_of)][-MOST_KEPT:]

    def end_aliases(self, subject):
        """After a move. It parts a plain model from its aliases on a GPU, and not on the simulator,
        where it copies nothing. So they must have survived it, and are then copied."""
        for kept in self.kept:
            if kept.alias_of is subject:
                kept.tensors, kept.alias_of = cloned(kept.tensors), None

    def everything(self):
        """Each tensor that the user can reach, by a name that says where."""
        for index, subject in enumerate(self.subjects):
            yield from described(f"model {index}", subject.model.named_parameters())
            yield from described(f"model {index}", subject.model.named_buffers())
        for index, optimiser in enumerate(self.optimisers):
            held = {id(p) for subject in self.subjects for p in subject.model.parameters()}
            parameters = enumerate(optimiser.param_groups[0]["params"])
            left = ((number, p) for number, p in parameters if id(p) not in held)
            yield from described(f"optimiser {index}'s parameter outside any model", left)
        for index, kept in enumerate(self.kept):
            for name, tensor in kept.tensors.items():
                yield f"kept {index} ({kept.kind}): {name}", tensor


class OffloadedWorld(PlainWorld):
    was_crowded = False

    def fill(self, model):
        tied = model.head.weight is model.table.weight
        model.to("meta")
        if tied:
            model.head.weight = model.table.weight
        return aimdo.offload(model, self.device, checkpoint=self.file, compress=self.compress)

    def load(self, loader):
        return aimdo.load(loader, device=self.device, compress=self.compress)

    def interrupt(self, action, count):
        modes = self.modes()
        with suppress(KeyboardInterrupt), interrupt_at(count):
            action()
        assert self.modes() == modes

    def modes(self):
        """Spilling's dispatch key comes and goes with the tensors in RAM."""
        return str(torchs_modes()).replace(", DeferredInit" * self.was_crowded, "")

    @contextmanager
    def crowded(self, subject, first):
        """Leaves too little for a long pass. `first` runs with spilling off, and may fail."""
        if not (subject.placed and self.card.can_be_crowded):
            yield
            return
        unit, self.was_crowded = self.card.large_unit, True
        aimdo.configure(headroom=unit)
        held_bytes = aimdo.stats().vram_bytes
        self.card.leave_free(max(12 * unit - held_bytes, 2 * unit))
        try:
            aimdo.configure(spill=False)
            with suppress(torch.OutOfMemoryError):
                first()
            aimdo.configure(spill=None)
            yield
            assert aimdo.stats(subject.model).verdict == "spill" or held_bytes > 10 * unit
        finally:
            self.card.give_back()
            aimdo.configure(headroom=None, spill=None)

    def place(self, model):
        return aimdo.offload(model, self.device, compress=self.compress)

    def take_back(self, model):
        aimdo.restore(model)

    def limit(self, size):
        aimdo.configure(vram_limit=size)


def described(owner, tensors):
    for name, tensor in tensors:
        yield f"{owner}: {name}'s looks", (tensor.device, tensor.stride(), tensor.requires_grad)
        # An offloaded weight may serve these two from different memory.
        yield f"{owner}: {name} on the host", tensor.detach().cpu()
        yield f"{owner}: {name} on the device", tensor.detach().clone()
        yield f"{owner}: {name}.grad", tensor.grad


def cloned(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def operation(frequency=1):
    def register(function):
        OPERATIONS[function.__name__] = (function, frequency)
        return function

    return register


def a_parameter(subject, dice):
    """Mostly a large one."""
    named = dict(subject.model.named_parameters())
    return dice.pick({name: p for name, p in named.items() if p.dim() > 1 or dice.random() < 0.2})


def a_layer(subject, dice):
    parts = subject.model.named_modules()
    return dice.pick({name: part for name, part in parts if isinstance(part, nn.Linear)})


# ---- Passes ----


def forward(world, subject, dice, autocast=False):
    device = world.device_of(subject)
    # No token twice, since a GPU may add up a row's gradients in any order.
    tokens = torch.tensor(dice.sample(range(VOCABULARY), dice.choice([1, 4])), device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        return subject.model(tokens)


def backward(output):
    if output.requires_grad:
        output.float().square().mean().backward()
    return output.detach()


MODES = {mode.__name__: mode for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad)}


@operation(8)
def run(world, subject, dice):
    with dice.pick(MODES)():
        return [forward(world, subject, dice) for _ in range(dice.pick([1, 1, 2, 4]))]


@operation(2)
def run_under_autocast(world, subject, dice):
    with dice.pick(MODES)():
        output = forward(world, subject, dice, autocast=True)
    return [backward(output)]


@operation(2)
def run_backward(world, subject, dice):
    return [backward(forward(world, subject, dice))]


@operation()
def run_backward_late(world, subject, dice):
    first = forward(world, subject, dice)
    world.limit(dice.pick(LIMITS))
    second = forward(world, dice.choice(world.subjects), dice)
    return [backward(first), backward(second)]


@operation()
def keep_graph(world, subject, dice):
    """As a user does who keeps a loss. The graph refers to the weights."""
    world.graph = forward(world, subject, dice)
    return [world.graph]


@operation(2)
def change_limit(world, subject, dice):
    world.limit(dice.pick(LIMITS))


# ---- Edits ----

VIEWS = {
    "whole": lambda tensor: tensor,
    "row": lambda tensor: tensor[len(tensor) // 3],
    "last rows": lambda tensor: tensor[-3:],
    "column": lambda tensor: tensor[..., :1],
    "strided": lambda tensor: tensor[::2][..., 1::3],
    "transposed": lambda tensor: tensor.t()[: len(tensor.t()) // 2 + 1],
}


def edit(tensor, dice):
    """Each is rounded once, so a CPU agrees with a GPU: a state dict may be on either."""
    with dice.pick({name: MODES[name] for name in ("no_grad", "inference_mode")})():
        view = dice.pick(VIEWS)(tensor)
        values = dice.like(view)
        lines, some = torch.atleast_1d(view, values)
        rows = torch.tensor(sorted({0, dice.randrange(len(lines))}), device=view.device)
        edits = {
            "mul_": lambda: view.mul_(-0.5),
            "add_": lambda: view.add_(values),
            "copy_": lambda: view.copy_(values),
            "fill_": lambda: view.fill_(1 / 64),
            "out=": lambda: torch.sub(values, view, out=view),
            "masked_fill_": lambda: view.masked_fill_(values > 0, 0),
            "index_copy_": lambda: lines.index_copy_(0, rows, some[: len(rows)]),
            "[rows] =": lambda: lines.__setitem__(rows, some[: len(rows)]),
            "[...] =": lambda: view.__setitem__(..., values),
        }
        dice.pick(edits)()


@operation(2)
def edit_parameter(world, subject, dice):
    edit(a_parameter(subject, dice), dice)


@operation(2)
def edit_data(world, subject, dice):
    edit(a_parameter(subject, dice).data, dice)


@operation()
def edit_storage(world, subject, dice):
    weight = a_layer(subject, dice).weight
    begin = (weight.storage_offset() + dice.randrange(64)) * weight.element_size()
    weight.untyped_storage()[begin : begin + 256].fill_(0)


def something_kept(world, dice):
    kept = dice.pick({f"kept {index} ({k.kind})": k for index, k in enumerate(world.kept)})
    large = {name: tensor for name, tensor in kept.tensors.items() if tensor.dim() > 1}
    return dice.pick(large or kept.tensors)


@operation(3)
def edit_kept(world, subject, dice):
    """An alias must pass the write on, and a snapshot must not."""
    if world.kept:
        edit(something_kept(world, dice), dice)


@operation(2)
def edit_kept_data(world, subject, dice):
    if world.kept:
        edit(something_kept(world, dice).data, dice)


@operation()
def assign_data(world, subject, dice):
    parameter = a_parameter(subject, dice)
    layouts = {
        "dense": lambda: dice.like(parameter),
        "transposed": lambda: dice.like(parameter.t()).t(),
        "computed": lambda: parameter.data * -0.5,
    }
    parameter.data = dice.pick(layouts)()


@operation()
def assign_data_and_keep(world, subject, dice):
    parameter = a_parameter(subject, dice)
    parameter.data = values = dice.like(parameter)
    world.keep("assigned to .data", {"values": values}, subject)


@operation()
def freeze_or_thaw(world, subject, dice):
    part = dice.pick({"model": subject.model, "table": subject.model.table})
    part.requires_grad_(dice.pick([True, True, False]))


@operation()
def cast(world, subject, dice):
    subject.dtype = dice.pick(DTYPES)
    subject.model.to(subject.dtype)


# ---- Aliases and snapshots ----


@operation(2)
def keep_state_dict(world, subject, dice):
    world.keep("state dict", subject.model.state_dict(), subject)


@operation()
def keep_view(world, subject, dice):
    parameter = a_parameter(subject, dice)
    whole = dice.pick({".data": lambda: parameter.data, "detach": parameter.detach})()
    view = dice.pick({name: view for name, view in VIEWS.items() if name != "row"})(whole)
    world.keep("view", {"view": view}, subject)


@operation()
def snapshot_with_cpu(world, subject, dice):
    state = {name: tensor.cpu() for name, tensor in subject.model.state_dict().items()}
    copies = world.device_of(subject) != CPU
    world.keep(".cpu() of a state dict", state, None if copies else subject)


@operation()
def snapshot_with_clone(world, subject, dice):
    take = dice.pick({"clone": cloned, "deepcopy": copy.deepcopy})
    world.keep("copy of a state dict", take(subject.model.state_dict()))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@operation()
def save_state_dict(world, subject, dice):
    world.keep("saved state dict", through_a_file(subject.model.state_dict()))


# ---- Loading ----


def a_state_for(world, subject, dice):
    """New values, a model's, or kept ones, for some or all of the subject's parameters."""
    wanted = dict(subject.model.named_parameters(remove_duplicate=False))
    sources = {"new": lambda: {name: dice.like(p) for name, p in wanted.items()}}
    sources |= {f"model {n}": other.model.state_dict for n, other in enumerate(world.subjects)}
    sources |= {f"kept {n}": kept.tensors.copy for n, kept in enumerate(world.kept)}
    state, share = dice.pick(sources)(), dice.pick([1, 0.3])
    return {
        name: state[name]
        for name, parameter in wanted.items()
        if name in state and state[name].shape == parameter.shape and dice.random() < share
    }


@operation(2)
def load_state_dict(world, subject, dice):
    subject.model.load_state_dict(a_state_for(world, subject, dice), strict=False)


def assign_state(world, subject, dice):
    state = {
        name: tensor.to(world.device_of(subject), subject.dtype).clone()
        for name, tensor in a_state_for(world, subject, dice).items()
    }
    subject.model.load_state_dict(state, strict=False, assign=True)
    subject.has_new_parameters = True
    return state


@operation()
def load_with_assign(world, subject, dice):
    assign_state(world, subject, dice)


@operation()
def load_with_assign_and_keep(world, subject, dice):
    if state := assign_state(world, subject, dice):
        world.keep("assigned state dict", state, subject)


# ---- New parts ----


@operation()
def replace_parameter(world, subject, dice):
    layer = a_layer(subject, dice)
    layer.weight = nn.Parameter(dice.like(layer.weight))
    subject.has_new_parameters = True


@operation()
def replace_layer(world, subject, dice):
    index = dice.pick(range(2 * BLOCKS))
    sizes = (HIDDEN, WIDTH) if index % 2 else (WIDTH, HIDDEN)
    subject.model.layers[index] = linear(dice, *sizes, subject.dtype, world.device_of(subject))
    subject.has_new_parameters = True


@operation()
def tie(world, subject, dice):
    subject.model.head.weight = subject.model.table.weight


@operation()
def add_adapter(world, subject, dice):
    layers, index = subject.model.layers, dice.pick(range(2 * BLOCKS))
    if not isinstance(base := layers[index], Adapted):
        rank = dice.pick([4, 128])  # the second is large enough to be offloaded
        options = (subject.dtype, world.device_of(subject), False)
        down = linear(dice, base.in_features, rank, *options)
        layers[index] = Adapted(base, down, linear(dice, rank, base.out_features, *options))
        subject.has_new_parameters = True


def adapters_of(subject):
    return {n: layer for n, layer in enumerate(subject.model.layers) if isinstance(layer, Adapted)}


@operation()
@torch.no_grad()
def merge_adapters(world, subject, dice):
    for index, layer in adapters_of(subject).items():
        weight, up, down = layer.base.weight, layer.up.weight, layer.down.weight
        way = dice.pick(["+=", "addmm_", ".data ="])
        if way == "+=":
            weight.data += up @ down
        elif way == "addmm_":
            weight.addmm_(up, down)
        else:
            weight.data = weight.data + up @ down
        subject.model.layers[index] = layer.base


@operation()
def remove_adapters(world, subject, dice):
    for index, layer in adapters_of(subject).items():
        subject.model.layers[index] = layer.base


def negated(layer, x):
    return -layer.inner_forward(x)


@operation()
def wrap_forward(world, subject, dice):
    """As accelerate's hooks do."""
    part = dice.pick({"model": subject.model, "layer": a_layer(subject, dice)})
    if not hasattr(part, "inner_forward"):
        part.inner_forward, part.forward = part.forward, functools.partial(negated, part)


# ---- Training ----


@operation()
def make_optimiser(world, subject, dice):
    kinds = {
        "SGD": functools.partial(torch.optim.SGD, lr=0.01),
        "momentum": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.5),
        "AdamW": functools.partial(torch.optim.AdamW, eps=1e-3),  # which float16 can hold
    }
    optimiser = dice.pick(kinds)(subject.model.parameters(), foreach=dice.pick([None, False, True]))
    optimiser.subject = subject
    world.optimisers = [*world.optimisers, optimiser][-MOST_OPTIMISERS:]


@operation(3)
def train(world, subject, dice):
    if not world.optimisers:
        make_optimiser(world, subject, dice)
    optimiser = dice.pick({f"optimiser {n}": each for n, each in enumerate(world.optimisers)})
    subject = optimiser.subject
    optimiser.load_state_dict(optimiser.state_dict())  # which follows casts and moves
    output = backward(forward(world, subject, dice))
    optimiser.step()
    optimiser.zero_grad(set_to_none=dice.pick([True, True, False]))
    return [output]


# ---- Passes that outgrow the card ----


def long_forward(world, subject, dice, cache, midway=lambda: None):
    """Hooks fill `cache` with 2 units for each layer, and mix it all into the output."""
    model, device = subject.model, world.device_of(subject)
    is_long = subject.placed and world.card.can_be_crowded
    rows = 2 * world.card.large_unit // (4 * WIDTH) if is_long else 64
    start = dice.values((64, WIDTH), torch.float32, device)

    def extend(layer, inputs, output):
        x = cache[-1] if cache else start.repeat(rows // 64, 1)
        cache.append(torch.tanh(x.roll(1, 0) + output[0, :WIDTH].float()))
        if len(cache) == 2 * BLOCKS:
            midway()

    def attend(head, inputs, output):
        mixed = functools.reduce(lambda x, each: torch.add(each, x, alpha=0.5), cache)
        return output + (mixed @ model.mix[:, :8].float()).mean().to(output.dtype)

    hooks = [layer.register_forward_hook(extend) for layer in model.layers]
    hooks.append(model.head.register_forward_hook(attend))
    try:
        return forward(world, subject, dice)
    finally:
        for hook in hooks:
            hook.remove()


@operation(3)
def run_long(world, subject, dice):
    cache, mode, seed = [], dice.pick(list(MODES)), dice.random()
    actions = {
        "nothing": lambda: None,
        "a new limit": lambda: change_limit(world, subject, dice),
        "addresses": lambda: [each.data_ptr() for each in cache],  # so they stay in RAM
    }
    if mode != "enable_grad":
        actions["an edit of the cache"] = lambda: [edit(each[:64], dice) for each in cache[::3]]
        actions["an edit of a weight"] = lambda: edit_data(world, subject, dice)
        actions["an edit of what was kept"] = lambda: edit_kept(world, subject, dice)
    if mode == "inference_mode":  # whose tensors only it may edit
        del actions["an edit of the cache"]

    def attempt():
        long_forward(world, subject, Dice(seed), [])

    first = dice.pick({"at once": lambda: None, "first with spill=False": torch.no_grad()(attempt)})
    with world.crowded(subject, first), MODES[mode]():
        if dice.pick({"whole": False, "after Ctrl-C": True}):
            world.interrupt(attempt, dice.randrange(20_000))
        output = backward(long_forward(world, subject, dice, cache, dice.pick(actions)))
    if mode != "inference_mode" and dice.pick({"and keep": True, "and drop": False}):
        world.keep("cache", {f"layer {n}": cache[n].detach()[:64] for n in (0, 3, 7)})
    return [output, cache[1].detach()]


# ---- Copies and moves ----


@operation()
def deep_copy(world, subject, dice):
    duplicate = copy.copy(subject)
    duplicate.model = copy.deepcopy(subject.model)
    world.add(duplicate)


@operation()
def save_model(world, subject, dice):
    world.add(Subject(world.place(through_a_file(subject.model)), subject.dtype))


@operation(2)
def offload_again(world, subject, dice):
    world.place(subject.model)
    if subject.has_new_parameters or not subject.placed:
        world.end_aliases(subject)
    subject.placed, subject.has_new_parameters = True, False


@operation()
def restore(world, subject, dice):
    world.take_back(subject.model)
    world.end_aliases(subject)
    subject.placed = False
    if dice.pick({"and offload": True, "and stay": False}):
        offload_again(world, subject, dice)


# ---- Files ----


def make_way(world):
    """Windows lets nobody write to a file that is in use."""
    if sys.platform == "win32":
        world.file = world.file.with_name(f"{world.file.name}+")


@operation(2)
def save_over_the_file(world, subject, dice):
    make_way(world)
    if dice.pick({"by name": True, "opened first": False}):
        torch.save(subject.model.state_dict(), world.file)
    else:
        with world.file.open("wb") as file:
            torch.save(subject.model.state_dict(), file)
    return list(torch.load(world.file).values())


@operation(2)
def disturb_the_file(world, subject, dice):
    scripts = {"deleted": 'rm -f "$0"', "replaced": 'echo new > "$0.new"; mv "$0.new" "$0"'}
    announced = {"touched": 'touch "$0"', "emptied": ': > "$0"', "opened": ': >> "$0"'}
    script = dice.pick(scripts | announced | {"dated": None})
    has_notice = sys.platform == "win32" or gives_notice(world.file.parent)
    if not script and has_notice and world.file.exists():
        os.utime(world.file, (dice.randrange(1 << 30),) * 2)
    elif script and sys.platform == "linux" and (has_notice or script in scripts.values()):
        in_shell(script, world.file)


def load_net(path, edit_one):
    """A loader that changes some of what it reads, and returns more than the model."""
    saved = torch.load(path)
    state, dtype = saved["model"], saved["model"]["mix"].dtype
    model = Net(False, dtype)
    model.load_state_dict(state | edit_one(state, saved["average"]), assign=edit_one is not copied)
    return model, saved["average"]


def copied(state, average):
    return {}


LOADERS = {
    "as it is": lambda state, average: {},
    "copied in": copied,
    "cloned": lambda state, average: cloned(state),
    "edited in place": lambda state, average: {"mix": state["mix"].mul_(-0.5)},
    "an edited clone": lambda state, average: {"mix": state["mix"].clone().add_(average["mix"])},
    "joined": lambda state, average: {"mix": torch.cat([state["mix"][:99], average["mix"][99:]])},
}


def save_run(world, subject):
    """Of the layers that a new model has too."""
    fresh, state = Net(False, subject.dtype).state_dict(), subject.model.state_dict()
    make_way(world)
    model = {name: state.get(name, value).cpu().clone() for name, value in fresh.items()}
    torch.save({"model": model, "average": fresh}, world.file)


@operation(2)
def resume(world, subject, dice):
    save_run(world, subject)
    model, average = world.load(functools.partial(load_net, world.file, dice.pick(LOADERS)))
    world.add(Subject(model, subject.dtype))
    world.keep("read by a loader", average)


@operation()
def map_a_file(world, subject, dice):
    save_run(world, subject)
    state, model = torch.load(world.file, mmap=True)["model"], Net(False, subject.dtype)
    # Where `.to()` copies nothing, a plain model would stay in the file.
    model.load_state_dict(cloned(state) if type(world) is PlainWorld else state, assign=True)
    world.add(Subject(world.place(model), subject.dtype))


# ---- Ctrl-C ----


@operation(3)
def interrupt(world, subject, dice):
    """Something that changes no value, so that it is all the same how far it gets."""
    weight, seed = a_parameter(subject, dice), dice.random()
    actions = {
        "a pass": lambda: forward(world, subject, Dice(seed)),
        "a state dict": lambda: cloned(subject.model.state_dict()),
        "a write": lambda: weight.data.mul_(1),
        "a deep copy": lambda: copy.deepcopy(subject.model),
    }
    action, count = dice.pick(actions), dice.randrange(dice.pick([100, 1000, 5000]))
    with dice.pick(MODES)():
        world.interrupt(action, count)
