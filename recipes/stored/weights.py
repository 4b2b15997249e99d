"""Files of weights: the error that they raise, and the tensors that one holds."""

from pathlib import Path

from recipes.files.safetensors import Entry, read_header

FLOATS = ("F32", "BF16", "F16", "F64")  # any other type is quantized


class WeightsError(Exception):
    """Weights cannot be read or written. The message names the cause and the fix."""


def tensors_in(path: Path) -> dict[str, Entry]:
    """The tensors of a safetensors file. Raises WeightsError unless it has all their bytes."""
    try:
        header, size = read_header(path), path.stat().st_size
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise WeightsError(f"{path} is not a safetensors file; a clone without git-lfs has only pointers") from None
    if size != (expected := max((entry.end for entry in header.values()), default=size)):
        raise WeightsError(f"{path} has {size:,} bytes, and its header describes {expected:,}")
    return header
