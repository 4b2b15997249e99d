from functools import partial
from inspect import signature
from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained
from tests.training.test_layouts import assert_same_training, in_small_buckets
from tests.upstream.helpers import built, in_ranks, train


@in_ranks()
def test_no_extension_build():
    import runpy

    with mock.patch("torch.utils.cpp_extension.load_inline", side_effect=ImportError) as build:
        runpy.run_module("megatron.core.inference.unified_memory")
    assert build.called


@in_ranks()
def test_in_place_of_transformer_engine():
    from recipes.backend.kernels.layers import local_layers

    local_layers.undo()
    with pytest.raises(Exception, match=r"TESpecProvider|Transformer ?Engine"):
        built("llm")


def recomputed_and_still_held(is_patched):
    """Of the inputs of attention's last layer, how many are in memory when the step has ended."""
    from weakref import ref

    from recipes.backend.patches.megatron import dispatcher_without_a_graph
    from tests.training.probes import fit_with

    def probe(model, trainer):
        made = []
        for block in model.towers[0].blocks:
            layer = block.self_attention.linear_proj
            layer.register_forward_pre_hook(lambda _, inputs: made.append(ref(inputs[0].untyped_storage())))
        return lambda: sum(each() is not None for each in made)

    if not is_patched:
        dispatcher_without_a_graph.undo()
    return fit_with(recipe_of("llama4", text_only=True, ep=2, recompute="full", max_steps=1), probe)


def test_dispatcher_without_a_graph():
    """Two of the four blocks have experts."""
    assert [on_ranks(2, recomputed_and_still_held, is_patched)[0] for is_patched in (True, False)] == [0, 2]


def times_sent_back(is_patched):
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher as Dispatcher

    from recipes.backend.patches.megatron import recompute_ends_at_the_experts

    if not is_patched:
        recompute_ends_at_the_experts.undo()
    with mock.patch.object(Dispatcher, "token_combine", autospec=True, side_effect=Dispatcher.token_combine) as sent:
        train("llama4", text_only=True, ep=2, recompute="full", max_steps=1, global_batch_size=2)
    return sent.call_count


def test_recompute_ends_at_the_experts():
    assert [on_ranks(2, times_sent_back, is_patched)[0] for is_patched in (True, False)] == [2, 4]


@in_ranks()
def test_router_without_transformer_engine():
    from recipes.backend.patches.megatron import router_without_transformer_engine

    router_without_transformer_engine.undo()
    with pytest.raises(NameError, match="te_general_gemm"):
        train("llama4", text_only=True)


@in_ranks()
def test_no_fused_helpers():
    import runpy

    import torch

    assert runpy.run_module("megatron.core.jit")["jit_fuser"] is torch.compile


@in_ranks()
def test_uncompile_helpers():
    import torch
    from megatron.core import jit
    from megatron.core.fusions import fused_bias_swiglu

    from recipes.backend.patches.megatron_import import uncompile_helpers

    plain = fused_bias_swiglu.swiglu
    jit.jit_fuser, fused_bias_swiglu.swiglu = torch.compile, torch.compile(plain)  # as a plain import leaves them
    uncompile_helpers.apply()
    assert fused_bias_swiglu.swiglu is plain and jit.jit_fuser(plain) is plain


@in_ranks()
def test_fused_l2_norm():
    import torch
    from megatron.core.transformer.torch_norm import L2Norm

    from recipes.backend.patches.megatron import fused_l2_norm

    x = torch.randn(3, 8, dtype=torch.bfloat16)
    ours = L2Norm(8)(x)
    fused_l2_norm.undo()
    with mock.patch("torch.nn.functional.rms_norm") as kernel:
        torch.testing.assert_close(L2Norm(8)(x), ours)
    assert not kernel.called


@in_ranks()
def test_shards_unchecked():
    """The second of two ranks is all that a trace has, and its shard does not start at the first row."""
    import torch
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from recipes.backend.patches.megatron_fsdp.hooks import shards_unchecked

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    shard = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with mock.patch("torch.distributed.all_gather_object", lambda all, own, **_: all.__setitem__(slice(2), [own] * 2)):
        with shards_unchecked:
            param_and_grad_buffer.validate_uneven_dtensor(shard)
        with pytest.raises(AssertionError, match="boundar"):
            param_and_grad_buffer.validate_uneven_dtensor(shard)


@in_ranks()
def test_plain_linears():
    import torch

    from recipes.backend.kernels.linear import linear
    from recipes.backend.patches.megatron import plain_linears

    plain_linears(linear).undo()
    layer = built("llm").module.decoder.layers[0].mlp.linear_fc2
    output, _ = layer(torch.randn(8, 1, 192))
    assert output.grad_fn.next_functions[0][0].name().startswith("LinearWithGradAccumulation")


@in_ranks()
def test_rotation_without_copies():
    from itertools import product

    import torch
    from megatron.core.models.common.embeddings import rope_utils

    from recipes.backend.patches.megatron import rotation_without_copies

    ours = rope_utils._apply_rotary_pos_emb_bshd
    rotation_without_copies.undo()
    theirs, heads = rope_utils._apply_rotary_pos_emb_bshd, torch.randn(6, 2, 3, 8, requires_grad=True)
    assert theirs(heads, torch.randn(6, 1, 1, 8)).grad_fn.name() == "CatBackward0"
    for pairs, is_interleaved, scale, dtype in product((4, 2), (False, True), (1, 2), (torch.float32, torch.float64)):
        half = torch.randn(6, 1, 1, pairs)
        angles = half.repeat_interleave(2, dim=-1) if is_interleaved else torch.cat([half, half], dim=-1)
        given = heads.to(dtype), angles, is_interleaved
        torch.testing.assert_close(ours(*given, mscale=scale), theirs(*given, mscale=scale))


@in_ranks()
def test_traceable_balance_loss():
    import torch

    from recipes.backend.patches.megatron import traceable_balance_loss

    traceable_balance_loss.undo()
    layer = built("llama4", text_only=True).module.decoder.layers[1].mlp.router
    with pytest.raises(torch._dynamo.exc.Unsupported, match="main_loss_backward_scale"):
        torch.compile(layer, fullgraph=True, backend="eager")(torch.randn(8, 1, 64))


def compiled_in_small_buckets(is_patched):
    import torch

    from recipes.backend.patches.megatron import gather_before_blocks

    if not is_patched:
        gather_before_blocks.undo()
    with mock.patch("torch.compile", partial(torch.compile, backend="eager")):
        return in_small_buckets(recipe_of("llm", max_steps=3, compile=True, overlap_param_gather=True))


def test_gather_before_blocks():
    run, _ = on_ranks(2, compiled_in_small_buckets, True)
    assert_same_training(run, trained(recipe_of("llm", max_steps=3, num_gpus=1)))
    with pytest.raises(AssertionError, match=r"(?s)_dynamo\.exc.*param_sync"):
        on_ranks(2, compiled_in_small_buckets, False)


@in_ranks()
def test_loss_from_head():
    from megatron.core.models.gpt import GPTModel

    whole_loss = mock.patch.object(GPTModel, "compute_language_model_loss", side_effect=MemoryError)
    with whole_loss as called, mock.patch("recipes.backend.kernels.loss.loss_from_head"), pytest.raises(MemoryError):
        train("llm")
    labels, logits = called.call_args.args
    assert logits.shape == (*labels.T.shape, recipe_of("llm").architecture.vocabulary)


@in_ranks()
def test_torch_adam():
    import runpy
    import sys

    from megatron.core import optimizer

    names = "transformer_engine", "transformer_engine.pytorch", "transformer_engine.pytorch.optimizers"
    with mock.patch.dict(sys.modules, dict.fromkeys(names, library := mock.Mock())):
        chosen = runpy.run_module("megatron.core.optimizer.__init__")
    assert chosen["Adam"] is library.FusedAdam and not chosen["USING_PYTORCH_OPTIMIZER"]
    assert [name for name in signature(optimizer.OptimizerConfig).parameters if "torch" in name] == [
        "use_torch_optimizer_for_cpu_offload"
    ]


@in_ranks()
def test_start_of_share():
    from megatron.core.optimizer import DistributedOptimizer

    assert [name for name in dir(DistributedOptimizer) if "param_range_map" in name] == [
        "_build_model_gbuf_param_range_map",
        "_get_model_param_range_map",
    ]


@in_ranks()
def test_symmetric_pools():
    from megatron.core import nccl_allocator

    from recipes.backend.patches.cpu.megatron import unregistered_user_buffers
    from recipes.backend.patches.nccl import symmetric_pools

    unregistered_user_buffers.undo()
    symmetric_pools.undo()
    nccl_allocator._allocator, nccl_allocator._build_nccl_allocator = object(), lambda: None
    with pytest.raises(ValueError, match="requires higher PyTorch version"):
        nccl_allocator.create_nccl_mem_pool(symmetric=True)


@in_ranks()
def test_allocator_without_headers():
    from megatron.core import nccl_allocator
    from torch.utils import cpp_extension

    from recipes.backend.patches.nccl import allocator_without_headers

    allocator_without_headers.undo()
    with mock.patch.object(cpp_extension, "load_inline") as build, mock.patch("os.makedirs"):
        nccl_allocator._build_nccl_allocator()
    options = build.call_args.kwargs
    assert (options["with_cuda"], options["extra_ldflags"]) == (True, ["-lnccl"])
    assert "site-packages" in options["build_directory"]


@in_ranks()
def test_register_or_fail():
    """NCCL cannot run here. This group refuses to register, as NCCL's does, until it has run a collective."""
    from megatron.core import nccl_allocator

    from recipes.backend.patches.cpu.megatron import unregistered_user_buffers
    from recipes.backend.patches.nccl import register_or_fail, registered_groups

    unregistered_user_buffers.undo()
    group, pool = mock.Mock(), mock.Mock(registration={})
    register = group._get_backend().register_mem_pool
    register.side_effect = RuntimeError("NCCL communicator has not been initialized")
    with mock.patch("torch.cuda.use_mem_pool"), mock.patch("torch.zeros"):
        with pytest.raises(RuntimeError, match="drop --nccl-ub"), nccl_allocator.nccl_mem(pool, group=group):
            pass
        assert not registered_groups
        register_or_fail.undo()
        with nccl_allocator.nccl_mem(pool, group=group):  # Megatron's own goes on
            pass
        register_or_fail.apply()
        group._get_backend().allreduce.side_effect = lambda *args: (
            register.configure_mock(side_effect=None) or mock.DEFAULT
        )
        with nccl_allocator.nccl_mem(pool, group=group):
            pass
    assert (register.call_count, registered_groups) == (3, {group})


@in_ranks()
def test_drop_gradient_buffer():
    from recipes.backend.optim import step

    with mock.patch.object(step, "drop_gradient_buffer") as dropped:
        train("llm", precision="bf16", global_batch_size=1)
    (ddp,) = dropped.call_args.args
    assert ddp.buffers[0].grad_data.untyped_storage().nbytes() >= 4 * recipe_of("llm").architecture.parameters


def without(name, value, twin, options):
    """The gradient norms of a run in which `recipes.backend.fsdp` has another value for this name."""
    with mock.patch(f"recipes.backend.fsdp.{name}", value):
        return train(*twin, **options).grad_norms


def nothing(*args):
    pass


def as_it_is(value):
    return value


class KeptAsTheyAre:
    enter = nothing

    def save(self, tensor):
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


def test_follow_weights():
    assert_goes_wrong_without("FollowWeights", KeptAsTheyAre, "diffusion", "tiny")


@in_ranks()
def test_count_parameters_once():
    from contextlib import nullcontext

    from recipes.backend import fsdp

    walks = mock.patch.object(fsdp.Root, "parameters", autospec=True, side_effect=fsdp.Root.parameters)
    with walks as walked, mock.patch.object(fsdp, "count_parameters_once", nullcontext()):
        train("llm", fsdp=True, max_steps=1)
    assert walked.call_count > len(list(walked.call_args.args[0].modules()))


@in_ranks()
def test_reduce_in_order():
    from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import GradReducePipeline as Pipeline

    reductions = mock.patch.object(Pipeline, "reduce_gradients", autospec=True, side_effect=Pipeline.reduce_gradients)
    with reductions as reduced, mock.patch("recipes.backend.fsdp.reduce_in_order"):
        train("llm", fsdp=True, max_steps=1, finetune="lora")  # whose first block has an input with no gradient
    pipeline, last = reduced.call_args.args  # those that no hook took
    places = [[*map(id, pipeline.buffer.params)].index(id(each)) for each in last]
    assert len(places) >= 8 and places not in (sorted(places), sorted(places, reverse=True)), places


@in_ranks(2)
def test_wait_for_a_slot():
    import torch

    usual = mock.patch("recipes.backend.fsdp.wait_for_a_slot")
    with usual, torch.compiler.set_stance("force_eager"), pytest.raises(AssertionError, match=r"fsdp_grads. No buffer"):
        train("llm", fsdp_double_buffer=True, compile=True)


@in_ranks()
def test_claim_main_gradient():
    """Megatron's own layers write into the buffer only with a kernel of Apex's."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    config = built("llm").config
    config.gradient_accumulation_fusion = True
    with pytest.raises(RuntimeError, match="fused_weight_gradient_mlp_cuda"):
        ColumnParallelLinear(4, 4, config=config, init_method=config.init_method)


@in_ranks(2)
def test_one_slot_reduction():
    from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import GradReducePipeline

    usual = mock.patch("recipes.backend.patches.megatron_fsdp.pool.OneSlotReduction", GradReducePipeline)
    with usual, pytest.raises(AssertionError, match=r"fsdp_grads. No buffer found"):
        train("llm", fsdp_double_buffer=True)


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


@in_ranks()
def test_no_master_weights():
    import torch

    model, data, trainer, optimizer = recipe_of("llm", num_gpus=1, max_steps=1, precision="bf16").build()
    trainer.fit(model, data)
    masters = [each for group in optimizer.groups for each in group["params"]]
    assert {each.dtype for each in masters} == {torch.float32}


@in_ranks(2)
def test_with_input_gradient():
    """Each of the two experts has a first block."""
    with (
        mock.patch("recipes.backend.fsdp.with_input_gradient", return_value=None),
        pytest.raises(AssertionError, match="No buffer"),
    ):
        train("diffusion", "tiny-wan2.2-14b", finetune="lora", fsdp_double_buffer=True)


@in_ranks(2)
def test_traceable_tensor_parallel():
    from recipes.backend.kernels.column_linear import column_linear
    from recipes.backend.kernels.linear import linear
    from recipes.backend.patches.megatron_tp import traceable_tensor_parallel

    traceable_tensor_parallel(linear, column_linear).undo()
    with pytest.raises(Exception, match="tensor_parallel") as raised:
        train("llm", tp=2, compile=True)
    assert "dynamo" in type(raised.value).__module__


@in_ranks(2)
def test_mesh_for_experts():
    from recipes.backend import fsdp

    with mock.patch.object(fsdp, "mesh_for_experts"), pytest.raises(AttributeError, match="get_expert_dp_group"):
        train("llama4", ep=2, fsdp=True)
