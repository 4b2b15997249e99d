"""What this process has asked of the emulated GPU."""

import ctypes
from collections import Counter

NAMES = ("launches", "triton_launches", "products", "collectives", "waits", "graph_launches", "cudnn_plans")


def counters() -> Counter[str]:
    """The counts so far, of all threads. Subtract an earlier result for those of one step."""
    counts = (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL(None), "emulator_counters")
    return Counter(dict(zip(NAMES, counts, strict=True)))
