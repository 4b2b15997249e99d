import pytest

from tests.upstream.helpers import in_ranks


def fake_mode():
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@in_ranks()
def test_is_fusible():
    import torch

    from recipes.backend.patches.fake.compiler import is_fusible

    graph, aten = torch.fx.Graph(), torch.ops.aten
    assert [is_fusible(graph.call_function(each)) for each in (aten.add.Tensor, aten.mm.default)] == [True, False]
    assert not [name for name in dir(torch.compiler) if "fus" in name]


@in_ranks()
def test_partitioning_backend():
    import torch

    assert not [name for name in torch.compiler.list_backends() if "partition" in name]


@in_ranks()
def test_fake_ranks():
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with fake_mode(), pytest.raises(RuntimeError):
        torch.distributed.all_gather_object([None, None], "own")


@in_ranks()
def test_even_experts():
    import torch
    from megatron.core.transformer.moe.moe_utils import permute

    with fake_mode(), pytest.raises(RuntimeError, match="masked_select"):
        permute(torch.ones(4, 8), torch.ones(4, 2) > 0, num_out_tokens=4)


@in_ranks()
def test_without_values():
    import torch
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    tracker = CudaRNGStatesTracker()
    tracker.add("own", 1)
    with fake_mode(), pytest.raises(RuntimeError), tracker.fork("own"):
        torch.ones(1)


@in_ranks()
def test_tracked_fake_tensors():
    import torch
    from torch.distributed._tools.mem_tracker import MemTracker

    from recipes.backend.patches.fake.tensors import tracked_fake_tensors

    def work(passes):
        layer = torch.nn.Linear(300, 500)
        for _ in range(passes):
            layer(torch.ones(1000, 300)).relu().T[:100].sum().backward()

    with fake_mode(), MemTracker(), pytest.raises(NotImplementedError):
        work(2)
    with MemTracker() as real:
        work(1)
    with tracked_fake_tensors() as peak:
        work(1)
    assert peak() == pytest.approx(real.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"], rel=0.01)
