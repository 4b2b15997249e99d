"""What must be in place while Megatron is imported."""

from collections.abc import Callable
from types import FunctionType

import torch
from torch.utils import cpp_extension

from recipes.backend.patches import Changes, Patch, replacing


@Patch
def no_extension_build() -> Changes:
    """Megatron compiles an extension for inference as it is imported. That takes seconds, crashes where there is nvcc
    but no GPU, and holds a lock file that hangs every later import if the process is killed."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise ImportError

    yield cpp_extension, "load_inline", refuse


@Patch
def no_fused_helpers() -> Changes:
    """Megatron and NeMo compile their small functions, even under --no-compile, where there may be no compiler.

    Within a block that we compile, those of FLUX crash torch's compiler.
    """
    yield torch, "compile", _as_it_is


@Patch
def uncompile_helpers() -> Changes:
    """The same, where Megatron was imported before we could step in."""

    def uncompiled(value: object) -> object:
        if value is torch.compile:
            return _as_it_is
        marks = vars(value) if type(value) is FunctionType else {}
        return value if marks.get("_torchdynamo_disable") else marks.get("_torchdynamo_orig_callable", value)

    yield from replacing(uncompiled)


def _as_it_is(function: Callable) -> Callable:
    return function
