"""What must be in place while Megatron is imported."""

import torch
from torch.utils import cpp_extension

from recipes.backend.patches import Changes, Patch


@Patch
def no_extension_build() -> Changes:
    """Megatron compiles an extension for inference as it is imported. That takes seconds, crashes where there is nvcc
    but no GPU, and holds a lock file that hangs every later import if the process is killed."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise ImportError

    yield cpp_extension, "load_inline", refuse


@Patch
def no_fused_helpers() -> Changes:
    """Megatron and NeMo compile their small functions whatever the device. On a CPU, that would take minutes."""
    yield torch, "compile", lambda function: function
