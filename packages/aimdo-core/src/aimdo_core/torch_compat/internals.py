"""Every private name of torch's that aimdo relies on. No other module spells one.

They are bound as this module is imported, so a torch that lacks any gives one error, at once.
"""

import copy
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from aimdo_core.base.errors import BackendError

_missing: list[str] = []


def unsupported(names: list[str]) -> BackendError:
    return BackendError(
        f"torch {torch.__version__} lacks {', '.join(names)}, which aimdo relies on. It needs "
        "torch 2.8 or later; if yours is newer than this aimdo, update aimdo or go back a torch."
    )


def _bind(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        _missing.append(f"torch.{name}")
        return None


def _attribute(example: object, name: str) -> str:
    """The name of an attribute that objects like `example` must have."""
    if not hasattr(example, name):
        _missing.append(f"{type(example).__name__}.{name}")
    return name


def _used_by(method: Any, name: str) -> str:
    """The same, where making an example would be slow."""
    if method and name not in method.__code__.co_names:
        _missing.append(f"{name} in {method.__qualname__}")
    return name


# ---- Tensors and storages ----

storage_from_pointer = _bind("_C._construct_storage_from_data_pointer")
make_wrapper_subclass = _bind("Tensor._make_wrapper_subclass")
set_conj, set_neg = _bind("_C._set_conj"), _bind("_C._set_neg")
is_functional_tensor = _bind("_is_functional_tensor")
data_property = _bind("_C.TensorBase.data")
version_of: Callable[[Tensor], int] = attrgetter(_attribute(Tensor, "_version"))
HOOK_TABLES = [
    _attribute(Tensor, f"_{kind}_hooks") for kind in ("backward", "post_accumulate_grad")
]
# What isinstance(tensor, nn.Parameter) looks for on a tensor of another class.
IS_PARAMETER = "_is_param"
storage_identity: Callable[[torch.UntypedStorage], int] = attrgetter(
    _attribute(torch.UntypedStorage, "_cdata")
)
tensor_identity: Callable[[Tensor], int] = attrgetter(_attribute(Tensor, "_cdata"))
is_alias_of = _bind("_C._is_alias_of")
has_storage = _bind("_C._has_storage")
base_of: Callable[[Tensor], Tensor | None] = attrgetter(_attribute(Tensor, "_base"))
SHARE_WITH_PROCESS = _attribute(torch.UntypedStorage, "_share_cuda_")
stock_data_pointer = _bind("_C.StorageBase.data_ptr")
holders_of = _bind("Tensor._use_count")
storage_holders = _bind("_C._storage_Use_Count")
swap_implementations = _bind("_C._swap_tensor_impl")
make_subclass, MAKE_SUBCLASS = _bind("Tensor._make_subclass"), "_make_subclass"
# Gives the first tensor the second's storage, and changes nothing else.
set_storage = _bind("_functionalize_unsafe_set")
lazy_clone, is_copy_on_write = _bind("_lazy_clone"), _bind("_C._is_cow_tensor")
forbid_writable_pointers = _bind("_C._set_throw_on_mutable_data_ptr")
# Older versions lack it.
swap_storage_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
# CPU-only builds lack it.
forbid_storage_access = getattr(torch._C, "_set_storage_access_error_msg", None)
# What torch.save opens its file with, and what then writes it.
OPEN_ARCHIVE = _attribute(torch.serialization, "_open_zipfile_writer")
WRITE_ARCHIVE = _attribute(torch.serialization, "_save")


def own(found: torch.UntypedStorage | Tensor) -> None:
    """One that comes from a weak reference would dangle if C++ let go of it meanwhile."""
    if fix := getattr(found, "_fix_weakref", None):
        fix()


# ---- Dispatch ----

MULTI_TENSOR_PREFIXES = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")

HIDDEN_COPY, HIDDEN_VIEW = "_to_copy", "_unsafe_view"
COLLECTIVE_LIBRARIES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
# By system: the library, and c10::impl::tls_set_dispatch_key_included as its compiler names it.
KEY_SETTERS = {
    "posix": ("libc10.so", "_ZN3c104impl29tls_set_dispatch_key_includedENS_11DispatchKeyEb"),
    "nt": ("c10.dll", "?tls_set_dispatch_key_included@impl@c10@@YAXW4DispatchKey@2@_N@Z"),
}

DispatchKey, DispatchKeySet = _bind("_C.DispatchKey"), _bind("_C.DispatchKeySet")
dispatch_keys_of = _bind("_C._dispatch_keys")
parse_dispatch_key = _bind("_C._dispatch_key_parse")
excluding_dispatch_key = _bind("_C._SetExcludeDispatchKeyGuard")
excluding_dispatch_keys = _bind("_C._ExcludeDispatchKeyGuard")
is_key_included = _bind("_C._dispatch_tls_is_dispatch_key_included")
set_key_included = _bind("_C._dispatch_tls_set_dispatch_key_included")
is_key_excluded = _bind("_C._dispatch_tls_is_dispatch_key_excluded")
operator_names = _bind("_C._dispatch_get_all_op_names")
# `torch.library.Library` takes ten times as long to register a kernel.
dispatch_library = _bind("_C._dispatch_library")
attention_priorities = _bind("_C._get_sdp_priority_order")
blas_library = _bind("_C._get_blas_preferred_backend")
frame_above = sys._getframe
no_torch_function = _bind("_C._disabled_torch_function_impl")
without_tracing_modes = _bind("utils._python_dispatch._disable_current_modes")
without_function_modes = _bind("_C.DisableTorchFunction")
without_subclass_functions = _bind("_C.DisableTorchFunctionSubclass")
without_python_dispatch = _bind("_C._DisableTorchDispatch")
# Each takes a quarter of the time of its public form, and Ctrl-C cannot skip its end. Outside
# inference mode gradients are on, and that end restores their mode too.
inference_mode, as_called = _bind("_C._InferenceMode"), _bind("_C._RestorePythonTLSSnapshot")
without_autograd = _bind("_C._AutoDispatchBelowADInplaceOrView")
without_transforms = _bind("_C._DisableFuncTorch")
jit_trace_state, set_jit_trace_state = (
    _bind("_C._get_tracing_state"),
    _bind("_C._set_tracing_state"),
)
correct_aliasing = _bind("utils._python_dispatch.return_and_correct_aliasing")
schema_of = attrgetter(_attribute(torch.ops.aten.add.Tensor, "_schema"))
TO_COPY = _bind("ops.aten._to_copy.default")
may_take_memory = _bind("_has_compatible_shallow_copy_type")
MAY_TAKE_MEMORY = _bind("ops.aten._has_compatible_shallow_copy_type.default")
can_decompose = _bind("_ops.OpOverload._can_decompose")
function_mode_is_on = _bind("_C._is_torch_function_mode_enabled")
function_modes = _bind("overrides._get_current_function_mode_stack")
push_function_mode = _bind("_C._push_on_torch_function_stack")
pop_function_mode = _bind("_C._pop_torch_function_stack")
set_grad_enabled = _bind("_C._set_grad_enabled")
dispatch_mode_count = _bind("_C._len_torch_dispatch_stack")
is_jit_tracing = _bind("_C._is_tracing")
transform_is_on = _bind("_C._are_functorch_transforms_active")
_bind("autograd.forward_ad._current_level")


def forward_ad_is_on() -> bool:
    return forward_ad._current_level >= 0


_OPERATOR_CALLS = {
    _bind(f"_ops.{kind}.__call__.__code__") for kind in ("OpOverload", "OpOverloadPacket")
}


def is_calling(frame: FrameType, operator: Any) -> bool:
    """Whether that is the frame in which `torch.ops` hands this very operator to the dispatcher."""
    called = frame.f_code in _OPERATOR_CALLS and frame.f_locals.get("self")
    return called is operator or called is operator.overloadpacket


# The classes for which optimisers pick their usual, multi-tensor kernels.
FOREACH_TYPES = [
    _bind(f"{module}._foreach_supported_types")
    for module in ("optim.optimizer", "utils._foreach_utils")
]

# ---- Training ----

push_saving_hooks = _bind("_C._autograd._push_saved_tensors_default_hooks")
pop_saving_hooks = _bind("_C._autograd._pop_saved_tensors_default_hooks")
top_saving_hooks = _bind("_C._autograd._top_saved_tensors_default_hooks")
saving_hooks_are_allowed = _bind("_C._autograd._saved_tensors_hooks_is_enabled")
FORBID_SAVING_HOOKS = "torch:_C._autograd._saved_tensors_hooks_disable"
COMPILED_BACKWARD = "CompiledFunctionBackward"
nodes_recorded = _bind("_C._autograd._get_sequence_nr")  # by autograd, on this thread
graph_task_id = _bind("_C._current_graph_task_id")  # -1 outside a backward pass
LOAD_OPTIMISER_TENSOR = "torch.optim.optimizer:Optimizer._process_value_according_to_param_policy"
MATRIX_OPTIMISERS = ("torch.optim._adafactor:adafactor", "torch.optim._muon:muon")

# ---- The compiler ----

FrameAction = _bind("_C._dynamo.eval_frame._FrameAction")
FrameStrategy = _bind("_C._dynamo.eval_frame._FrameExecStrategy")
set_frame_strategy = _bind("_C._dynamo.eval_frame.set_code_exec_strategy")
# Set within a compiled call, also after a graph break, where any callee may start a graph.
frame_compiler = _bind("_C._dynamo.eval_frame.get_eval_frame_callback")
compile_context = _bind("_guards.CompileContext.try_get")
tracing_context = _bind("_guards.TracingContext.get")
INDUCTOR = "torch._inductor.compile_fx"  # which takes seconds to import
UnsupportedOperator = _bind("_subclasses.fake_tensor.UnsupportedOperatorException")
# What the compiler writes on each parameter and buffer of a module that it traces.
STATIC_MARK = "_dynamo_static_input_type"


def fix_sizes(tensor: Tensor) -> None:
    """While the compiler traces."""
    torch._dynamo.mark_static(tensor)


def run_while_tracing(function: Any) -> Any:
    """The compiler calls it, where it would trace it. The public way takes seconds to import."""
    function._dynamo_marked_constant = True
    return function


@functools.lru_cache(1024)
def kernel_on(compiled: Any, width: int, height: int, stream: int) -> Callable[..., object]:
    """One of Triton's on that grid, as a function of its arguments. It goes as the compiler's do,
    since the public way costs the host far more."""
    how = (width, height, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)
    launcher, passed_on = compiled.run, list[Any]()
    if "launch" in vars(launcher):  # its C function, whose own Python takes a third as long again
        recorder = copy.copy(launcher)
        recorder.launch = lambda *given: passed_on.extend(given)
        recorder(*how, ...)
    if passed_on and passed_on.pop() is ...:
        return functools.partial(launcher.launch, *passed_on)
    return functools.partial(launcher, *how)


# Past the patch that keeps a tensor from moving, for one that is too small to move.
raw_address: Callable[[Tensor], int] = _bind("_C.TensorBase.data_ptr")
any_autocast_is_on: Callable[[], bool] = _bind("_C._is_any_autocast_enabled")


# ---- Modules ----

_module = nn.Module()
PARAMETERS = _attribute(_module, "_parameters")
BUFFERS = _attribute(_module, "_buffers")
APPLY = _attribute(_module, "_apply")
SAVE_TO_STATE_DICT = _attribute(_module, "_save_to_state_dict")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter(PARAMETERS)
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter(BUFFERS)
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter(_attribute(_module, "_modules"))
unsaved_buffer_names = attrgetter(_attribute(_module, "_non_persistent_buffers_set"))
compiled_call_of = attrgetter(_attribute(_module, "_compiled_call_impl"))
# A module's own method, which its class or its instance may have replaced; and torch's.
apply_of, stock_apply = attrgetter(APPLY), _bind("nn.Module._apply")
REGISTRATION_HOOKS = [
    _bind(f"nn.modules.module._global_{kind}_registration_hooks")
    for kind in ("parameter", "buffer")
]
forward_pre_hooks: Callable[[Any], dict[int, Any]] = attrgetter("_forward_pre_hooks")
PRUNING_MASK = "_mask"  # after the name of the tensor that it masks
pruned_name_of: Callable[[Any], str] = attrgetter("_tensor_name")
# Those of TorchScript, ONNX and torch.export, which take them before they call the module.
TAKERS_OF_PARAMETERS = (
    "torch.jit._recursive:create_script_module",
    "torch.jit._trace:_unique_state_dict",
    "torch.export._trace:_export",
)
EXPORT = TAKERS_OF_PARAMETERS[-1]
parse_to = _bind("_C._nn._parse_to")
stock_linear = _bind("_C._nn.linear")
convolution_of = attrgetter(_attribute(nn.Conv1d, "_conv_forward"))

flatten_rnn_weights = _bind("nn.RNNBase._init_flat_weights")
rnn_weight_names = attrgetter(_used_by(flatten_rnn_weights, "_flat_weights_names"))

if _missing:
    raise unsupported(_missing)


def maker_of(fn: Any) -> str:
    """The method that has given `Module._apply` that function, such as "Module.to"."""
    return str(getattr(inspect.unwrap(fn), "__qualname__", "")).partition(".<locals>")[0]


def destination_of(fn: Any) -> torch.device | None:
    """The device that was named to `Module.to` or `Module.cuda`, if that made it."""
    if (maker := maker_of(fn)) not in ("Module.to", "Module.cuda"):
        return None
    fn = inspect.unwrap(fn)
    place = fn.__closure__[fn.__code__.co_freevars.index("device")].cell_contents
    if maker == "Module.cuda" and place is None:
        return torch.device("cuda")
    return None if place is None else torch.device(place)


# ---- Those that only builds with torch.distributed have ----

BROADCAST_COALESCED = "_broadcast_coalesced"
FSDP_PARAMETER_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param"


def buckets_of(tensors: list[Tensor], bucket_bytes: int) -> list[list[int]]:
    assign = torch.distributed._compute_bucket_assignment_by_size  # type: ignore[attr-defined]
    return assign(tensors, [bucket_bytes])[0]


# ---- Those that only GPU builds have ----


def _gpu_call(name: str) -> Any:
    if not hasattr(torch._C, name):
        raise unsupported([f"torch._C.{name}"])
    return getattr(torch._C, name)


def raw_stream_getter() -> Callable[[int], int]:
    """The public call builds a Stream object, which costs more than a whole lease."""
    return _gpu_call("_cuda_getCurrentRawStream")  # type: ignore[no-any-return]


def current_device_getter() -> Callable[[], int]:
    return _gpu_call("_cuda_getDevice")  # type: ignore[no-any-return]


def allocator_settings() -> tuple[str, bool]:
    """The native allocator's, as they were last given; and whether its segments are expandable."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    given = next(text for name, text in settings.items() if name.endswith("_CONF"))
    return given, settings["expandable_segments"]


def set_allocator_settings(text: str) -> None:
    """Options that it leaves out go back to their defaults."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or _gpu_call("_cuda_cudaCachingAllocator_set_allocator_settings"))(text)


def forbid_data_access(storage: torch.UntypedStorage, message: str) -> None:
    """From now on, any operator on a tensor over it raises a RuntimeError with that message."""
    _gpu_call("_set_storage_data_ptr_access_error_msg")(storage_identity(storage), message)


def loading_rules(module: object) -> tuple[list[str], ...] | None:
    """Of a transformers or diffusers model: what it keeps in float32, what it always keeps so, and
    what it ignores in a checkpoint."""
    kept = "_keep_in_fp32_modules"
    if not hasattr(type(module), kept):
        return None
    names = (kept, f"{kept}_strict", "_keys_to_ignore_on_load_unexpected")
    rules = (getattr(module, name, None) or () for name in names)
    return tuple([rule] if isinstance(rule, str) else list(rule) for rule in rules)
