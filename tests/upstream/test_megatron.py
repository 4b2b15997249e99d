from inspect import signature
from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained
from tests.upstream.helpers import built, in_ranks, train


@in_ranks()
def test_no_extension_build():
    import runpy

    with mock.patch("torch.utils.cpp_extension.load_inline", side_effect=ImportError) as build:
        runpy.run_module("megatron.core.inference.unified_memory")
    assert build.called


@in_ranks()
def test_local_layers():
    from recipes.backend.patches.megatron import local_layers

    local_layers.undo()
    with pytest.raises(Exception, match=r"TESpecProvider|Transformer ?Engine"):
        built("llm")


@in_ranks()
def test_router_without_transformer_engine():
    from recipes.backend.patches.megatron import router_without_transformer_engine

    router_without_transformer_engine.undo()
    with pytest.raises(NameError, match="te_general_gemm"):
        train("llama4", text_only=True)


@in_ranks()
def test_fuse_adam():
    with mock.patch("recipes.backend.strategy.fuse_adam") as fuse:
        train("llm")
    (optimizer,) = fuse.call_args.args
    assert {group["fused"] for group in optimizer.param_groups} == {None}


@in_ranks()
def test_start_of_share():
    from megatron.core.optimizer import DistributedOptimizer

    assert [name for name in dir(DistributedOptimizer) if "param_range_map" in name] == [
        "_build_model_gbuf_param_range_map",
        "_get_model_param_range_map",
    ]


@in_ranks()
def test_can_register_symmetrically():
    from megatron.core import nccl_allocator

    from recipes.backend.patches.cpu.megatron import unregistered_user_buffers

    unregistered_user_buffers.undo()
    nccl_allocator._allocator, nccl_allocator._build_nccl_allocator = object(), lambda: None
    with pytest.raises(ValueError, match="requires higher PyTorch version"):
        nccl_allocator.create_nccl_mem_pool(symmetric=True)


@in_ranks()
def test_has_nccl_allocator():
    from megatron.core import nccl_allocator

    assert nccl_allocator._allocator is None
    assert not [name for name in dir(nccl_allocator) if name.startswith(("is_", "has_")) and "torch" not in name]


def without(name, value, twin, options):
    """The gradient norms of a run in which `recipes.backend.fsdp` has another value for this name."""
    with mock.patch(f"recipes.backend.fsdp.{name}", value):
        return train(*twin, **options).grad_norms


def nothing(*args):
    pass


def as_it_is(value):
    return value


def kept_as_it_is(tensor):
    kept = tensor.detach()
    return lambda: kept


def assert_goes_wrong_without(name, value, *twin, **options):
    """Such a run fails, or has other gradients than one rank has."""
    expected = trained(recipe_of(*twin, num_gpus=1, max_steps=2, **options)).grad_norms
    norms, _ = on_ranks(2, without, name, value, twin, options | {"fsdp_double_buffer": True})
    assert norms != pytest.approx(expected, rel=1e-3)


def test_root():
    with pytest.raises(AssertionError, match=r"rank .: Traceback"):
        on_ranks(2, without, "Root", as_it_is, ["flux"], {"fsdp_double_buffer": True})


def test_end_last_backward():
    with pytest.raises(AssertionError, match="No buffer found"):
        options = {"fsdp_double_buffer": True, "finetune": "full"}
        on_ranks(2, without, "end_last_backward", nothing, ["neva"], options)


def test_follow_weight():
    assert_goes_wrong_without("follow_weight", kept_as_it_is, "diffusion", "tiny")


class Untraced:
    __init__ = start_pass = nothing


def test_traced_prefetch():
    with pytest.raises(AssertionError, match="No buffer found"):
        on_ranks(2, without, "TracedPrefetch", Untraced, ["diffusion"], {"fsdp_double_buffer": True})


def test_all_blocks_allocator():
    live = trained(recipe_of("flux", max_steps=2, fsdp_double_buffer=True, double_buffer_pool="megatron")).effective
    assert live["allocator"] == "FixedPoolAllocator"
    assert live["pooled_blocks"] == [f"single_blocks.{index}" for index in range(4)]


@in_ranks()
def test_pool_for_all_blocks():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

    settings = [*signature(DistributedDataParallelConfig).parameters, *signature(FullyShardedDataParallel).parameters]
    assert not [name for name in settings if "pool" in name or "alloc" in name]
