"""Gives the results of torch's CUDA operators their values, by computing each again on the CPU.

Device memory is host memory, so a CPU tensor can lie on it. The CUDA operator still runs, with its checks and its
allocations. No dispatch mode is involved, so torch's compiler and fast paths behave as usual. The kernels of Triton and
of extensions get no values.

A large model cannot afford all values. It gets those that programs read: counts, indices, masks, and tensors of a few
numbers. Where these come from a tensor that has no values, they are zero.
"""

import re
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from launchers.emulator.inside import work
from launchers.emulator.inside.on_cpu import computed
from launchers.emulator.inside.tensors import on_host, tensors_in

MOST_FLOATS, MOST_INTEGERS = 256, 2**22  # in a tensor that gets values, unless all do
# These compute nothing, or call others that do. That form of pow is handed a number on the device.
LEFT_ALONE = re.compile(
    r"aten::(_?empty|new_empty|set_|_?resize|record_stream|is_|_local_scalar|_fused_sdp_choice|_efficientzero"
    r"|_(cudnn|efficient)_attention_|_scaled_dot_product_flash|_pin_memory|_assert|_to_sparse|_nested|pow.Tensor_Tensor_out)"
)
SIZED_BY_VALUES = re.compile(r"aten::(nonzero$|_?unique|bincount|repeat_interleave|equal)")
_library = torch.library.Library("aten", "IMPL")


def install(everything: bool) -> None:
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is replaced
        for name in ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]:
            if name.startswith("aten::") and not LEFT_ALONE.match(name):
                packet, _, overload = name.removeprefix("aten::").partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not operator.is_view:
                    kernel = torch._disable_dynamo(partial(_Kernel(operator, everything).run))
                    _library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


class _Kernel:
    """An operator's CUDA kernel, followed by the values of its results."""

    def __init__(self, operator: Any, everything: bool) -> None:
        self.operator, self.everything, self.on_cuda = operator, everything, torch.library.get_kernel(operator, "CUDA")
        arguments = list(enumerate(operator._schema.arguments))
        self.tensor_places = {place for place, each in arguments if str(each.type) == "Tensor"}
        self.writes = [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableFuncTorch():
            started = time.perf_counter()
            given = self._with_wrapped_numbers(args)
            values = self._values(given, kwargs)
            if values is not None and SIZED_BY_VALUES.match(self.operator.name()):
                return self._sent(values)
            work.emulating(started)
            result = work.run_operator(self.operator, partial(self.on_cuda.call_boxed, keys), given, kwargs)
            started = time.perf_counter()
            if values is None:
                self._make_up(result, given)
            else:
                self._write(self._written(given, kwargs) or tree_leaves(result), values)
            work.emulating(started)
            return result

    def _with_wrapped_numbers(self, args: Sequence[Any]) -> list[Any]:
        """Python is handed a number where torch had wrapped it in a tensor, and the kernel takes only the tensor."""
        return [
            _wrapped(each, args) if place in self.tensor_places and isinstance(each, int | float) else each
            for place, each in enumerate(args)
        ]

    def _written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self.writes])

    def _has_values(self, tensor: Tensor) -> bool:
        return self.everything or tensor.numel() <= (MOST_FLOATS if tensor.is_floating_point() else MOST_INTEGERS)

    def _values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """The values of the results, or of the arguments that are written. None where they are not worth having."""
        if not all(map(self._has_values, tensors_in([args, [*kwargs.values()]]))):
            return None
        written = set(map(id, self._written(args, kwargs)))
        args, kwargs = tree_map_only(
            Tensor, lambda each: on_host(each).clone() if id(each) in written else on_host(each), (args, kwargs)
        )
        try:
            results = computed(self.operator, args, kwargs)
        except Exception as error:
            if self.everything:
                raise RuntimeError(f"the emulated GPU has no values for {self.operator}: {error}") from error
            return None  # its inputs may be leftovers in memory
        return self._written(args, kwargs) or tree_leaves(results)

    def _write(self, targets: list[Any], results: list[Any]) -> None:
        for target, values in zip(targets, results, strict=False):
            is_for_device = isinstance(target, Tensor) and target.is_cuda and self._has_values(target)
            if is_for_device and values is not None and target.numel() == values.numel():
                finite = (
                    values if self.everything or not values.is_floating_point() else values.float().nan_to_num(0, 0, 0)
                )
                on_host(target).copy_(finite.reshape(target.shape))

    def _make_up(self, result: Any, args: Sequence[Any]) -> None:
        """Make the results zero that could be read. But rows take turns at being largest, so experts are even."""
        for target in tensors_in([result]):
            if target.is_cuda and self._has_values(target):
                on_host(target).zero_()
        if self.operator is torch.ops.aten.topk.default and self._has_values(indices := result[1]):
            on_host(indices).copy_(torch.arange(indices.numel(), device="cpu").view(indices.shape) % args[0].shape[-1])

    def _sent(self, values: list[Any]) -> Any:
        """Results whose size only their values tell. As the operator does, this waits for the device."""
        torch.cuda.current_stream().synchronize()
        sent = [each.cuda(non_blocking=True) if isinstance(each, Tensor) else each for each in values]
        return sent[0] if len(self.operator._schema.returns) == 1 else tuple(sent)


def _wrapped(number: float, beside: Sequence[Any]) -> Tensor:
    """A tensor of one value that, like the number, leaves the type of the result alone."""
    dtype = next(each.dtype for each in beside if isinstance(each, Tensor))
    kind = 0 if dtype == torch.bool else 2 if dtype.is_floating_point or dtype.is_complex else 1
    return torch.tensor(number, dtype=dtype if (bool, int, float).index(type(number)) <= kind else None, device="cpu")
