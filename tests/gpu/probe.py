"""`--customize probe.py:probe`: each rank writes down what each of its steps asked of the device."""

import gc
import json
import os
import warnings
from collections import Counter
from pathlib import Path


def share_one_card():
    """NCCL refuses two ranks of one host on one card. So each is a node of its own, and they talk over loopback."""
    rank = os.environ["RANK"]
    os.environ.update(GROUP_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def probe(build):
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from launchers.emulator.inside.counters import counters
    from recipes.spec.accelerators import is_emulated

    if build.model.plan.hardware.nodes > 1:
        share_one_card()
    steps, lines = [], []

    def counts():
        graphs = Counter(graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return graphs + counters() if is_emulated() else graphs

    def connected():
        """The sizes of the groups that NCCL has connected."""
        groups = [each for each in torch.distributed.distributed_c10d._world.pg_map if each.name() == "nccl"]
        return [each.size() for each in groups if each._get_backend(torch.device("cuda"))._is_initialized()]

    def note(text, category, file, line, *unused):
        if "synchronizing" in str(text) and "prototype" not in str(text):
            lines.append(f"{file.rpartition('site-packages/')[2]}:{line}")

    def start(*unused):
        steps.append(counts())
        lines.clear()
        gc.disable()  # so that what only the collector would free shows as growth
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")

    def end(*unused):
        torch.cuda.set_sync_debug_mode("default")
        steps[-1] = {
            "counts": counts() - steps[-1],
            "bytes": torch.cuda.memory_allocated(),
            "waits_at": sorted(set(lines)),
            "connected": connected(),
        }
        Path(__file__).with_name(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(steps))

    build.trainer.callbacks.insert(0, LambdaCallback(on_train_batch_start=start, on_train_batch_end=end))
