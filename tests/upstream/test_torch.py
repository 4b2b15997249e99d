from inspect import signature

from tests.upstream.helpers import in_ranks


@in_ranks()
def test_weight_behind():
    import torch

    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert weight.T._base is weight
    assert not [name for name in dir(weight) if "base" in name and not name.startswith("_")]


@in_ranks()
def test_allocation_history():
    from torch.cuda import memory

    assert "max_entries" in signature(memory._record_memory_history_impl).parameters and memory._dump_snapshot
    assert not {"record_memory_history", "dump_snapshot"} & set(dir(memory))
