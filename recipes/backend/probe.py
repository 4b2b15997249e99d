"""What torch alone can tell of a site: its devices, whether it can compile, and how fast the ranks reduce."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

BYTES = {"gloo": 2**24, "nccl": 2**28}
REPEATS = 5


def devices(is_cpu: bool) -> dict[str, Any]:
    names = None if is_cpu else [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if distributed.is_nccl_available() else None
    return {"devices": names, "cuda": torch.version.cuda, "nccl": nccl}


def run_one_kernel(device: str) -> None:
    torch.compile(lambda x: 2 * x + 1, fullgraph=True)(torch.ones(8, device=device)).cpu()  # the copy waits for it


def all_reduce(is_cpu: bool) -> dict[str, Any]:
    """The bus bandwidth of nccl-tests: the bytes that a ring's link carries in a second. None for one rank."""
    backend = "gloo" if is_cpu or not torch.cuda.is_available() else "nccl"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else None
    if device:
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, timeout=timedelta(minutes=3), device_id=device)
    ranks, values = distributed.get_world_size(), torch.ones(BYTES[backend] // 4, device=device)
    distributed.all_reduce(values)  # the first connects the ranks
    if (total := values[-1].item()) != ranks:
        raise ArithmeticError(f"the ones of {ranks} ranks add up to {total}")
    started = time.perf_counter()
    for _ in range(REPEATS):
        distributed.all_reduce(values)
    values[-1].item()  # which waits for the device
    seconds = (time.perf_counter() - started) / REPEATS
    distributed.barrier()
    distributed.destroy_process_group()
    return {"backend": backend, "bus_bytes_per_second": 2 * (ranks - 1) / ranks * values.nbytes / seconds or None}
