"""What this process has asked of the emulated GPU."""

import ctypes
from collections import Counter
from functools import cache

NAMES = (
    "launches",
    "triton_launches",
    "products",
    "copies",
    "collectives",
    "waits",
    "graph_launches",
    "cudnn_plans",
    "windows",
)


def counters() -> Counter[str]:
    """The counts so far, of all threads. Subtract an earlier result for those of one step."""
    return Counter(dict(zip(NAMES, _counts(), strict=True)))


def launches() -> int:
    """The kernels of all kinds so far, and the copies."""
    return sum(_counts()[:4])


@cache
def _counts() -> ctypes.Array:
    return (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL(None), "emulator_counters")
