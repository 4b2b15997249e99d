"""The estimate against torch's FLOP counter, the tensors that autograd keeps, and Megatron's live buffers."""

import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from recipes.estimate import state
from recipes.estimate.passes import saved_bytes
from recipes.estimate.state import local_parameters, state_bytes
from recipes.models.transformer import Stack
from tests.helpers import FULL_PRESETS, TWINS, recipe_of
from tests.ranks import on_ranks, trained
from tests.training.probes import fit_with, probed
from tests.training.test_compiled import WITHOUT_CODE
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, WAN, cases


def resized(family, model, **options):
    """A twin with other dimensions than its own, in other proportions."""
    is_language = family not in ("flux", "diffusion")
    sizes = {"seq_length": 256} if is_language else {"height": 192, "width": 128, "text_length": 48}
    shared = {"num_gpus": 1, "max_steps": 1, "precision": "bf16", "micro_batch_size": 2, "global_batch_size": 2}
    recipe = recipe_of(family, model, **sizes | shared | options)
    old = recipe.architecture
    if is_language:
        vision = old.vision and replace(old.vision, hidden=64, ffn=160, heads=4, kv_groups=4)
        text = replace(old.text, layers=6, hidden=128, ffn=448, heads=8, kv_groups=2)
        return replace(recipe, architecture=replace(old, text=text, vision=vision, vocabulary=1024))
    other = {"joint_blocks": 3, "single_blocks": 3, "layers": 4, "channels": (32, 96, 128), "depths": (0, 2, 3)}
    return replace(recipe, architecture=replace(old, **{name: other[name] for name in other.keys() & vars(old)}))


def flop_counter():
    """torch's own, with its formula for attention on the CPU's kernel, and a backward pass of twice the forward."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    aten = torch.ops.aten
    return FlopCounterMode(
        display=False,
        custom_mapping={
            aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
            aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: (
                2 * sdpa_flop_count(*shapes[1:4])
            ),
            # Each token meets one expert. In a weight's gradient, the experts share the inner axis instead.
            aten._grouped_mm: lambda left, right, *_, **__: 2 * left[0] * left[1] * right[-1],
        },
    )


class Kept:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


def keeping(model, forward):
    """The result of a forward pass, and the bytes of the distinct storages that autograd then holds, but weights."""
    import torch

    boxes = weakref.WeakSet()

    def pack(tensor):
        boxes.add(box := Kept(tensor))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor):
        result = forward()
    weights = {weight.untyped_storage()._cdata for weight in model.module.parameters()}
    storages = {box.tensor.untyped_storage()._cdata: box.tensor.untyped_storage().nbytes() for box in boxes}
    return result, sum(count for key, count in storages.items() if key not in weights)


def kept_bytes(model, trainer):
    step, found = model.forward_step, []

    def measured(batch):
        result, count = keeping(model, lambda: step(batch))
        found.append(count)
        return result

    model.forward_step = measured
    return lambda: found[0]


def counted_flops(model, trainer):
    counter = flop_counter().__enter__()
    return counter.get_total_flops


def estimated_bytes(recipe):
    return saved_bytes(recipe, stage=0)


def expected_flops(recipe):
    """The estimate leaves out what is done twice, and a trained output layer makes its logits again for backward."""
    model, tuning = recipe.architecture, recipe.tuning
    if not hasattr(model, "vocabulary") or tuning.finetune == "lora" or "language" in tuning.freeze:
        return recipe.estimate().flops_per_step
    tokens = recipe.batch.global_batch_size * recipe.data.seq_length
    return recipe.estimate().flops_per_step + 2 * tokens * model.text.hidden * model.vocabulary


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases([(TWINS, {}), (LANGUAGE[1:], {"freeze": "vision"}), ([LANGUAGE[1]], {"freeze": "vision,language"})])
    + cases([([LANGUAGE[0]], {"finetune": "lora"}), ([LANGUAGE[0]], {"finetune": "lora", "lora_separate": True})]),
)
def test_flops_are_those_that_torch_counts(family, model, options):
    recipe = resized(family, model, precision="fp32", **options)
    assert expected_flops(recipe) == pytest.approx(probed(recipe, counted_flops), rel=0.02)


SPLIT = {"num_gpus": 2}
ACTIVATIONS = [
    (TWINS, {}),
    (TWINS, {"precision": "fp32", "recompute": "selective"}),
    (TWINS, {"finetune": "lora"}),
    (LANGUAGE, {"recompute": "full"}),
    ([LANGUAGE[0], WAN], {"recompute_layers": 2}),
    ([LANGUAGE[1], DIT], {"offload_layers": 2}),
    ([LANGUAGE[1]], {"freeze": "vision,language"}),
    ([*LANGUAGE, FLUX, DIT], SPLIT | {"tp": 2}),
    ([LANGUAGE[0], WAN, DIT], SPLIT | {"cp": 2}),
    ([LANGUAGE[1]], SPLIT | {"pp": 2}),
]


@pytest.mark.parametrize(("family", "model", "options"), cases(ACTIVATIONS))
def test_activations_are_those_that_autograd_keeps(family, model, options):
    recipe = resized(family, model, **options)
    assert estimated_bytes(recipe) == pytest.approx(probed(recipe, kept_bytes), rel=0.1)


def kept_when_compiled(recipe):
    import torch

    with mock.patch("torch.compile", partial(torch.compile, backend=WITHOUT_CODE)):
        return fit_with(recipe, kept_bytes)


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases([([FLUX], {"recompute": "cheap", "finetune": "lora", "quantize": "int8"})])
    + cases([([WAN], SPLIT | {"recompute": "cheap", "cp": 2}), ([LANGUAGE[0]], {"recompute": "all-but-attention"})]),
)
def test_partial_recompute_keeps_what_is_estimated(family, model, options):
    recipe = resized(family, model, compile=True, **options)
    kept = on_ranks(recipe.hardware.num_gpus, kept_when_compiled, recipe)[0]
    assert estimated_bytes(recipe) == pytest.approx(kept, rel=0.1)


def live_state(model, trainer):
    import torch

    def finish():
        wrapper, optimizer = trainer.strategy.megatron_parallel[0].module, trainer.optimizers[0].mcore_optimizer
        adams = [each.optimizer for each in getattr(optimizer, "chained_optimizers", [optimizer])]
        moments = [
            share.state[name]
            for shares in trainer.optimizers[0].mcore_optimizer.owner.shares
            for share in shares
            for name in ("exp_avg", "exp_avg_sq")
        ]
        if not model.plan.sharding.fsdp:
            buffers = wrapper.buffers + wrapper.expert_parallel_buffers
            weights, gradients = [each.param_data for each in buffers], [each.grad_data for each in buffers]
            masters = [weight for adam in adams for group in adam.param_groups for weight in group["params"]]
        else:
            groups = wrapper.param_and_grad_buffer.parameter_groups
            kinds = "model_weight_buffer", "main_grad_buffer", "main_weight_buffer"
            weights, gradients, masters = ([getattr(group, kind).data for group in groups] for kind in kinds)

        def total(tensors):
            local = (
                each.to_local() if isinstance(each, torch.distributed.tensor.DTensor) else each for each in tensors
            )
            return sum(tensor.nbytes for tensor in local)

        return total(weights), total(gradients), total(moments + masters)

    return finish


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases(
        [
            ([FLUX, LANGUAGE[1]], {}),
            ([FLUX, LANGUAGE[1]], {"fsdp": True}),
            ([LANGUAGE[0]], {"grad_precision": "bf16"}),
            ([LANGUAGE[0]], {"grad_precision": "bf16", "fsdp": True}),
            ([LANGUAGE[3]], {"tp": 2}),
            ([LANGUAGE[3]], {"pp": 2}),
            ([LANGUAGE[2]], {"ep": 2}),
        ]
    ),
)
def test_the_state_is_that_of_megatrons_buffers(family, model, options):
    recipe = resized(family, model, num_gpus=2, micro_batch_size=1, **options)
    live, ours = probed(recipe, live_state), state_bytes(recipe, stage=0)
    assert (ours.weights, ours.gradients, ours.optimizer) == pytest.approx(live, rel=0.01)


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_the_pool_is_as_large_as_estimated(family, model):
    recipe = resized(family, model, num_gpus=2, micro_batch_size=1, max_steps=2, fsdp_double_buffer=True)
    assert trained(recipe).effective["pool_bytes"] == pytest.approx(recipe.estimate().bytes.double_buffer, rel=0.01)


def most_gathered(shrink, model, trainer):
    """The most bytes that FSDP's whole buckets take at once, with its limits on them divided by `shrink`."""
    fsdp, held, most = model.module.module, {}, [0]
    fsdp.suggested_RS_queue_capacity //= shrink
    fsdp.suggested_AG_prefetch_size //= shrink

    def watch(buffer):
        fetch, free = buffer.fetch_bucket, buffer.free_bucket_storage

        def fetch_bucket(*args, **kwargs):
            bucket = fetch(*args, **kwargs)
            held[buffer] = bucket.data.nbytes
            most.append(sum(held.values()))
            return bucket

        buffer.fetch_bucket, buffer.free_bucket_storage = fetch_bucket, lambda: (held.pop(buffer, 0), free())

    for group in fsdp.param_and_grad_buffer.parameter_groups:
        watch(group.model_weight_buffer)
        watch(group.main_grad_buffer)
    return lambda: max(most)


@pytest.mark.parametrize("shrink", [1, 1000])
def test_what_fsdp_gathers_without_a_pool_is_as_estimated(shrink, monkeypatch):
    # Shrunk, Megatron's limits cover a few of these blocks, as they do of a full model's.
    monkeypatch.setattr(state, "QUEUED_GRADIENTS", state.QUEUED_GRADIENTS // shrink)
    monkeypatch.setattr(state, "PREFETCHED_WEIGHTS", state.PREFETCHED_WEIGHTS // shrink)
    recipe = resized("llm", "tiny", num_gpus=2, micro_batch_size=1, fsdp=True)
    recipe = replace(recipe, architecture=replace(recipe.architecture, text=Stack(16, 128, 448, 8, 2)))
    assert state.gathered_bytes(recipe) == pytest.approx(probed(recipe, partial(most_gathered, shrink)), rel=0.01)


def parameters_of_rank(recipe, rank):
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from recipes.backend.models.base import make_model
    from recipes.backend.strategy import layout_of

    torch.distributed.init_process_group("fake", rank=rank, world_size=recipe.hardware.num_gpus, store=FakeStore())
    sizes = {name: size for name, size in layout_of(recipe).items() if name.endswith("_size")}
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model, chunks = make_model(recipe), recipe.parallelism.vp
    with torch.device("meta"):
        networks = [model.network(chunk if chunks > 1 else None) for chunk in range(chunks)]
    return sum(weight.numel() for network in networks for weight in network.parameters())


@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_each_stage_of_a_full_preset_has_the_estimated_parameters(family, model):
    recipe = recipe_of(family, model, **({"tp": 2} if model.startswith(("flux-", "neva")) else {}))
    stages, ranks = recipe.parallelism.pp, recipe.hardware.num_gpus
    for stage in range(stages):
        last_rank = (stage + 1) * ranks // stages - 1
        assert on_ranks(1, parameters_of_rank, recipe, last_rank) == [local_parameters(recipe, stage)]
