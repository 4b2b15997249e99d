"""Stands in for all other ranks of a job, so that one process can be any rank of it. They are taken to be like it.

c/nccl.c does that for tensors on the device. This does it for the rendezvous, gloo, and Python's objects.
"""

import os
from typing import Any

from torch import distributed
from torch.distributed import distributed_c10d

NCCL_ID_BYTES = 128


class _Store(distributed.Store):
    """Whatever a rank waits for is there. Another rank would have written it, and that is only ever NCCL's id."""

    def set(self, key: str, value: bytes) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(NCCL_ID_BYTES)

    def add(self, key: str, amount: int) -> int:
        return amount

    def check(self, keys: list[str]) -> bool:
        return False  # NCCL's watchdog asks whether another rank has failed

    def wait(self, *args: Any) -> None:
        pass

    def clone(self) -> "_Store":
        return self


def stand_in() -> None:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  registers the backend "fake"

    store, start, new_group = _Store(), distributed.init_process_group, distributed.new_group

    def init_process_group(backend: str = "nccl", **options: Any) -> None:
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        start(backend, **place | options | {"init_method": None, "store": store})

    def group_without_gloo(ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **more: Any) -> Any:
        return new_group(ranks, timeout, "fake" if backend == "gloo" else backend, *args, **more)

    def all_gather_object(gathered: list[Any], own: Any, *args: Any, **options: Any) -> None:
        gathered[:] = [own] * len(gathered)

    for module in (distributed, distributed_c10d):
        module.init_process_group, module.new_group = init_process_group, group_without_gloo
        module.all_gather_object, module.broadcast_object_list = all_gather_object, lambda *args, **options: None
