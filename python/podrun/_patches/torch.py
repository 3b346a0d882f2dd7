"""Patches PyTorch, and looks up its private names. Attributes listed here are read in place."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from podrun import _native
from podrun._debug import debug
from podrun._patches import PrivateNames

_core = PrivateNames(
    "torch",
    "podrun.torch",
    # These show a write in place, and the user's gradient hooks.
    "torch:Tensor._version",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    # The check for a mean loss reads the autograd graph.
    "torch._C:_functions.MeanBackward0._input_metadata",
    "torch._C:_functions.MulBackward0._saved_other",
    "torch._C:_functions.MulBackward0._saved_self",
    "torch._C:_functions.NllLossBackward0._saved_reduction",
)
# PyTorch has no public pytrees, and no public way to treat many small tensors in one call.
tree_leaves = _core.get("torch.utils._pytree:tree_leaves")
tree_map = _core.get("torch.utils._pytree:tree_map")
tree_map_only = _core.get("torch.utils._pytree:tree_map_only")
foreach_copy = _core.get("torch:_foreach_copy_")
foreach_add = _core.get("torch:_foreach_add_")
foreach_div = _core.get("torch:_foreach_div")
flatten_tensors = _core.get("torch._utils:_flatten_dense_tensors")
unflatten_tensors = _core.get("torch._utils:_unflatten_dense_tensors")
# These layers update buffers in the forward pass.
NormBase = _core.get("torch.nn.modules.batchnorm:_NormBase")
SpectralNormLayer = _core.get("torch.nn.utils.parametrizations:_SpectralNorm")
SpectralNormHook = _core.get("torch.nn.utils.spectral_norm:SpectralNorm")
BUILT_IN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
"""The attributes that every module has."""
_KINDS_OF_HOOKS = "forward", "forward_pre", "backward", "backward_pre", "post_accumulate_grad"

backend = PrivateNames("torch", 'the back end "podrun"')
_autograd_engine = backend.get("torch.autograd:Variable._execution_engine")
_running_backward_pass = backend.get("torch._C:_current_graph_task_id")

# A budget measures the tensors that operations make, and tells operations apart by their number.
memory_budget = PrivateNames("torch", "available_memory_proportion")
TorchDispatchMode = memory_budget.get("torch.utils._python_dispatch:TorchDispatchMode")
sequence_number = memory_budget.get("torch._C:_autograd._get_sequence_nr")

# Without this, gradients are summed after the backward pass, and not during it.
gradient_hooks = PrivateNames("torch", "gradient hooks")
graph_task_id = gradient_hooks.get("torch._C:_current_graph_task_id")

# Without these, an instance's replicas run in turn.
threads = PrivateNames(
    "torch", "threads", "torch.random:default_generator", "torch.nn:Module._compiled_call_impl"
)
num_function_modes = threads.get("torch._C:_len_torch_function_stack")
num_dispatch_modes = threads.get("torch._C:_len_torch_dispatch_stack")
is_thread_profiled = threads.get("torch.autograd:_profiler_enabled")
_all_schemas = threads.get("torch._C:_jit_get_all_schemas")
_has_kernel = threads.get("torch._C:_dispatch_has_kernel_for_dispatch_key")

# Without this, attention's backward pass on a GPU is named as an operation that does not repeat.
_attention = PrivateNames("torch", "deterministic attention")
_set_deterministic = _attention.get("torch._C:_set_deterministic_algorithms")
ATTENTION_BACKWARDS = ["_scaled_dot_product_flash_attention_backward", "_flash_attention_backward"]
ATTENTION_BACKWARDS += [name.replace("flash", "efficient") for name in ATTENTION_BACKWARDS]
_strict_lock = threading.RLock()

# Without this, a model that goes to "cuda" before the first `Loader` starts on the first GPU.
_lazy_cuda = PrivateNames("torch", "the choice of a GPU")
_call_on_cuda_start = _lazy_cuda.get("torch.cuda:_lazy_call")

# Without these, replicas run in turn while `torch.profiler` is on, so that it sees them all.
_profiler = PrivateNames("torch", "the profiler")
_Profile = _profiler.get("torch.autograd.profiler:profile")
_ProfilerOptions = _profiler.get("torch._C._profiler:_ExperimentalConfig")

# A sharded tensor is a subclass without storage, for which optimizers must take the usual kernels.
sharding = PrivateNames("torch", "sharding", "torch._C:_current_graph_task_id")
make_wrapper = sharding.get("torch:Tensor._make_wrapper_subclass")
no_torch_function = sharding.get("torch._C:_disabled_torch_function_impl")
without_torch_function = sharding.get("torch._C:DisableTorchFunctionSubclass")
_storage_users = sharding.get("torch._C:_storage_Use_Count")
_frame_callback = sharding.get("torch._C._dynamo.eval_frame:get_eval_frame_callback")
_FOREACH_TYPES = [
    sharding.get(f"torch.{module}:_foreach_supported_types")
    for module in ("optim.optimizer", "utils._foreach_utils")
]

_COLLECTIVES = ("all", "reduce", "broadcast", "gather", "scatter", "send", "recv")
_thread = threading.local()


def require_core() -> None:
    """Copies of a model, snapshots and checkpoints use these dictionaries of each module."""
    module = torch.nn.Module()
    _core.require(module, "_buffers", "_non_persistent_buffers_set", "_parameters", "_modules")
    _core.require(module, "_forward_hooks", "_forward_pre_hooks")


def is_compiled(function: Any) -> bool:
    """Returns whether `torch.compile` or TorchScript has made this function or module."""
    if not isinstance(function, torch.nn.Module):
        # The wrapper's file gives it away in a version that has renamed the marker.
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        return hasattr(function, "_torchdynamo_orig_callable") or "/torch/_dynamo/" in file
    is_wrapped = function._compiled_call_impl is not None or "_orig_mod" in function._modules
    is_scripted = isinstance(function, torch.jit.ScriptModule)
    return is_wrapped or is_scripted or is_compiled(function.forward)


@functools.cache
def profile_all_threads() -> None:
    """Patches the profiler, which by default records only the thread that has started it."""
    if _profiler.problem(_Profile, "config"):
        return
    usual = _Profile.config

    @functools.wraps(usual)
    def config(profile: Any, *arguments: Any, **options: Any) -> Any:
        profile.experimental_config = _with_all_threads(profile.experimental_config)
        return usual(profile, *arguments, **options)

    _Profile.config = config


def _with_all_threads(options: Any) -> Any:
    """The options cannot be read or set one by one, and their order follows the version."""
    wanted = _ProfilerOptions(profile_all_threads=True)
    given, plain = options.__getstate__(), _ProfilerOptions().__getstate__()
    if given == plain:
        return wanted
    fields = zip(given, plain, wanted.__getstate__(), strict=True)
    changed = _ProfilerOptions.__new__(_ProfilerOptions)
    changed.__setstate__(tuple(own if new == old else new for own, old, new in fields))
    return changed


def allow_in_foreach(*kinds: type) -> None:
    for supported in _FOREACH_TYPES:
        supported.extend(kinds)


def hook_tables(model: torch.nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yields the hooks of its layers and weights, with the names of those."""
    for path, one in (*model.named_modules(prefix="model"), *model.named_parameters("model")):
        tables = (getattr(one, f"_{kind}_hooks", None) for kind in _KINDS_OF_HOOKS)
        yield from ((path, table) for table in tables if table)


def has_forward_hook(one: object) -> bool:
    return bool(vars(one).get("_forward_hooks") or vars(one).get("_forward_pre_hooks"))


def drop_weak_references(model: torch.nn.Module) -> None:
    """Those of a recurrent layer forbid a swap of its weights. `Module.to` makes them anew."""
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module._flat_weight_refs = []


def before_assigning_data(assign: Callable[[Any, Any], bool]) -> None:
    """Patches `Tensor.data`, which would crash on a sharded value. `assign` may do its work."""
    kind: Any = torch.Tensor
    usual = kind.data

    def set_data(tensor: Any, new: Any) -> None:
        if not assign(tensor, new):
            usual.__set__(tensor, new)

    kind.data = property(usual.__get__, set_data)


def is_in_compiled_code() -> bool:
    """Unlike `is_compiling`, it holds too where Dynamo has given up, and runs the code as it is."""
    return bool(_frame_callback())


def num_sharers(tensor: torch.Tensor) -> int:
    """Counts the other tensors that have its storage. Versions differ in what else they count."""
    pair = tensor, torch.empty(1, device="cpu")
    users, of_one = (_storage_users(one.untyped_storage()._cdata) for one in pair)
    return int(users - of_one)


def before_loading_optimizers(change: Callable[[Any, Any], Any]) -> None:
    """Patches `Optimizer.load_state_dict`, which has hooks only for one optimizer at a time."""
    kind: Any = torch.optim.Optimizer
    original = kind.load_state_dict

    @functools.wraps(original)
    def load_state_dict(optimizer: Any, state_dict: Any) -> None:
        original(optimizer, change(optimizer, state_dict))

    kind.load_state_dict = load_state_dict


def set_nccl_timeout(options: Any, timeout: object) -> None:
    PrivateNames("torch", "NCCL").require(options, "_timeout")
    options._timeout = timeout


def all_gather_into(backend: Any, output: torch.Tensor, own: torch.Tensor) -> Any:
    """The public name is from PyTorch 2.13."""
    return (getattr(backend, "all_gather_single", None) or backend._allgather_base)(output, own)


def set_gpu_once_used(device: torch.device) -> None:
    """Starts no CUDA, which a forked child could not use, and a spawned worker does not need."""
    if not _lazy_cuda.missing:
        _call_on_cuda_start(lambda: torch.cuda.set_device(device))


@functools.cache
def make_attention_deterministic() -> torch.library.Library:
    """Patches the dispatcher to run attention's backward kernels in the strict deterministic mode.

    In the mode that only warns, all other operations take their deterministic kernels, and these do
    not. The cache keeps the returned library, and so its kernels, alive.
    """
    library = torch.library.Library("aten", "IMPL")
    this_key = torch.DispatchKey.BackendSelect

    def kernel(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # The mode is global, so another replica's thread must not end it meanwhile.
        with _strict_lock:
            is_on = torch.are_deterministic_algorithms_enabled()
            only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
            _set_deterministic(is_on, warn_only=False)
            try:
                return operation.redispatch(keys.remove(this_key), *args, **kwargs)
            finally:
                _set_deterministic(is_on, warn_only=only_warns)

    for name in () if _attention.missing else ATTENTION_BACKWARDS:
        if packet := getattr(torch.ops.aten, name, None):
            strict = functools.partial(kernel, packet.default)
            library.impl(packet.default, strict, this_key.name, with_keyset=True)
    return library


def after_this_backward_pass(callback: Callable[[], object]) -> None:
    """Does nothing unless this thread is in a backward pass."""
    if _running_backward_pass() != -1:
        _autograd_engine.queue_callback(callback)


def compile_static_shapes() -> None:
    """Makes Dynamo compile each shape anew, or the code would depend on an instance's history."""
    config = getattr(sys.modules.get("torch._dynamo"), "config", None)
    if config and getattr(config, "automatic_dynamic_shapes", True):
        limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)
        _configure(config, automatic_dynamic_shapes=False, **limits)
        debug("turned off the dynamic shapes of torch.compile")


def compile_without_timing() -> None:
    """Stops Inductor from choosing kernels by their speed, since those add in different orders."""
    config = importlib.import_module("torch._inductor.config")
    if hasattr(config, "deterministic"):
        _configure(config, deterministic=True)
    else:
        # Before PyTorch 2.10, these two time kernels even with deterministic algorithms.
        _configure(config, dynamic_scale_rblock=False, shape_padding=False)


def has_timed_kernels() -> bool:
    """A program can ask Inductor for tuning, which PyTorch 2.8 and 2.9 then do in any mode."""
    if hasattr(sys.modules.get("torch._inductor.config"), "deterministic"):
        return False
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("inductor", ())
    return any(name.startswith(("benchmarking.", "select_algorithm_autotune")) for name in counters)


def _configure(config: Any, **values: object) -> None:
    """Sets the defaults too, since newer versions keep an assigned value for one thread only."""
    PrivateNames("torch", "torch.compile").require(config, "_config", *values)
    for name, value in values.items():
        config._config[name].default = value
        setattr(config, name, value)


@functools.cache
def refuse_collectives_in_micro_batches() -> None:
    """Patches `ProcessGroup`: instances have different micro-batches, so a call there may hang."""

    def checked(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, *arguments: Any, **options: Any) -> Any:
            _native.check_outside_micro_batch()
            if not name.startswith(("send", "recv")):
                _native.before_collective(group.size())
            return method(group, *arguments, **options)

        return call

    for name in dir(dist.ProcessGroup):
        if name.startswith(("_all", "_reduce", *_COLLECTIVES)) or name.endswith("barrier"):
            setattr(dist.ProcessGroup, name, checked(name, getattr(dist.ProcessGroup, name)))
    debug("patched ProcessGroup to refuse collectives inside a micro-batch")


class _ThreadDefaultGenerator:
    """Serves `torch.get_rng_state` and its like, on which activation checkpointing relies."""

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "generator", torch.default_generator), name)


@functools.cache
def install_thread_generators() -> torch.library.Library:
    """Patches the dispatcher to give each replica's thread its own default CPU generator.

    Every random operation ends in a kernel that takes a `generator`. Just above those kernels, the
    thread's own is put in where the caller gave none. So other operations cost nothing extra,
    dropout inside attention is covered, and the bits are those of the default generator with that
    seed. The cache keeps the returned library, and so its kernels, alive.
    """
    library = torch.library.Library("aten", "IMPL")
    for schema in _all_schemas():
        arguments = [argument.name for argument in schema.arguments]
        if schema.name.startswith("aten::") and "generator" in arguments:
            _intercept(library, schema, arguments.index("generator"))
    vars(torch.random)["default_generator"] = _ThreadDefaultGenerator()
    debug("patched PyTorch's random kernels to use a generator for each thread")
    return library


def _intercept(library: torch.library.Library, schema: Any, position: int) -> None:
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    try:
        has_kernel = _has_kernel(name, "CPU")
    except RuntimeError:  # Only TorchScript knows it.
        return
    if not has_kernel:
        return
    packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
    operation = getattr(packet, schema.overload_name or "default")
    is_positional = not schema.arguments[position].kwarg_only
    this_key, cpu = torch.DispatchKey.BackendSelect, torch.DispatchKey.CPU

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(this_key)
        is_given = kwargs.get("generator") is not None or (is_positional and len(args) > position)
        if not is_given and hasattr(_thread, "generator") and keys.highestPriorityTypeId() == cpu:
            kwargs["generator"] = _thread.generator
        return operation.redispatch(keys, *args, **kwargs)

    library.impl(operation, kernel, this_key.name, with_keyset=True)


@contextmanager
def thread_generator(seed: int) -> Iterator[None]:
    outer = dict(vars(_thread))
    _thread.generator = torch.Generator().manual_seed(seed)
    try:
        yield
    finally:
        del _thread.generator
        vars(_thread).update(outer)
