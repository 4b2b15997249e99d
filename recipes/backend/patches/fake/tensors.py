"""torch's fake tensors and its memory tracker, made to follow a whole trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed._tools.mem_tracker import MemTracker, _MemRefType, _ModState
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from recipes.backend.patches import Changes, Patch

aten, CPU = torch.ops.aten, torch.device("cpu")


@Patch
def without_values() -> Changes:
    """Megatron compares random states by value. torch changes a fake weight's type by a swap, which tracking bars."""

    def apply(self: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for module in self.modules() if recurse else [self]:
            for weight in module.parameters(recurse=False):
                weight.data = convert(weight.data)
            module._buffers.update({name: convert(each) for name, each in module.named_buffers(recurse=False)})
        return self

    yield CudaRNGStatesTracker, "fork", lambda *args: nullcontext()
    yield nn.Module, "_apply", apply


@contextmanager
def tracked_fake_tensors() -> Iterator[Callable[[], int]]:
    """In here, tensors have shapes and no values. It gives a function that returns the most bytes they have taken.

    torch's tracker refuses a module that runs twice in a step, and its fake tensors fail on Megatron's counts and
    collectives.
    """
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, _Tracker(mode) as tracker:
        yield lambda: tracker._peak_mem.get(CPU, 0)


class _Tracker(MemTracker):
    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode
        self.results: dict[Any, Any] = {}  # the layout of what each call returned
        self._mod_tracker.__enter__ = self._mod_tracker.__exit__ = lambda *args: None  # no figures by module

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it calls again with its own shard
        if FakeTensor not in types and _is_bookkeeping(function, args, kwargs):
            with _disable_current_modes():
                return function(*args, **kwargs)
        if function.namespace == "c10d":  # several have no fake kernel, and none allocates
            with _disable_current_modes():
                return function(*_only_rows(args), **kwargs)
        if function is aten._local_scalar_dense.default and getattr(args[0], "constant", None) is None:
            return 1.0 if args[0].is_floating_point() else 1
        if function is aten.masked_select.default and not isinstance(args[1], FakeTensor):
            with _disable_current_modes():
                function, args = aten.new_empty.default, (args[0], [int(args[1].sum())])
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not self.mode:
            return function(*args, **kwargs)  # torch is working out shapes for itself
        result = self._quickly(function, args, kwargs)
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, FakeTensor):
                self._track(_MemRefType.ACT, each)
        self._update_peak_stats(_ModState.PEAK_FW)
        return result

    def _quickly(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What fake tensors would return, at a fraction of their cost where that is plain to see."""
        is_plain = bool(args) and isinstance(args[0], FakeTensor) and args[0].constant is None
        if is_plain and function.is_view:
            with _disable_current_modes(), in_kernel_invocation_manager(self.mode):
                views = function(*args, **kwargs)
            return self._fake(views) if isinstance(views, Tensor) else [self._fake(each) for each in views]
        if function._schema.is_mutable or function.is_view:
            is_in_place = function.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in function.tags
            if is_in_place and (is_plain or not function._schema.returns):
                return args[0] if function._schema.returns else None
            return function(*args, **kwargs)
        key = function, repr(_layout((args, list(kwargs.items()))))
        if (known := self.results.get(key)) is not None:
            with _disable_current_modes():
                made = [self._fake(torch.empty_strided(*each[:2], dtype=each[2], device="meta")) for each in known[1]]
            return known[0](made) if known[0] else made[0]
        result = function(*args, **kwargs)
        parts = result if isinstance(result, list | tuple) else [result]
        if all(_is_new(each, args) for each in parts):
            self.results[key] = type(result) if parts is result else None, _layout(parts)
        return result

    def _fake(self, meta: Tensor) -> FakeTensor:
        return FakeTensor(self.mode, meta, CPU)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.size(), value.stride(), value.dtype
    return [_layout(each) for each in value] if isinstance(value, list | tuple) else value


def _is_new(result: Any, args: Any) -> bool:
    """Whether it is a fake tensor with no known value, in memory of its own."""
    if not isinstance(result, FakeTensor) or result.constant is not None or result.fake_device != CPU:
        return False
    return all(result.untyped_storage() is not each.untyped_storage() for each in _tensors(args))


def _is_bookkeeping(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation on real tensors only counts or indexes. Megatron reads such results, so they stay real."""
    if dtype := kwargs.get("dtype"):
        return dtype in (torch.int32, torch.int64)
    if tensors := list(_tensors(args)):
        return function is aten._local_scalar_dense.default or not any(each.is_floating_point() for each in tensors)
    return function.overloadpacket is aten.arange and all(isinstance(each, int) for each in args)


def _only_rows(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(*value.shape[:1], 0)
    return [_only_rows(each) for each in value] if isinstance(value, list | tuple) else value
