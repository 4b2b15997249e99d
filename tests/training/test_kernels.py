"""The fused parts, each against the plain arithmetic that it stands for."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, train_in, trained
from tests.training.probes import probed
from tests.training.test_layouts import FLUX, LANGUAGE, assert_same_training, cases
from tests.upstream.helpers import built, in_ranks


def largest_tensor(run):
    """The most values in the result of any one operation."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Watch():
        run()
    return max(sizes)


@pytest.mark.parametrize(("is_trained", "keeps"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("to_compile", [True, False])
@in_ranks(2)
def test_the_chunked_loss_and_its_gradients_are_the_plain_ones(is_trained, keeps, to_compile):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from recipes.backend.kernels.loss import Passes, _CrossEntropy, _slopes, _totals
    from recipes.spec.work import loss_chunks

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    group, tokens, words = torch.distributed.group.WORLD, 203, 1010  # neither cuts evenly
    hidden, weight = torch.randn(tokens, 16, requires_grad=True), torch.randn(words, 16, requires_grad=True)
    labels, scales = torch.randint(words, (tokens,)), torch.rand(tokens)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="none")
    expected.backward(scales)

    ours, rows = hidden.detach().requires_grad_(), weight.detach().chunk(2)[group.rank()].requires_grad_(is_trained)

    def run():
        passes = Passes(_totals, _slopes) if to_compile else Passes()
        losses = _CrossEntropy.apply(ours, rows, None, None, labels, group, passes, loss_chunks(tokens), keeps)
        torch.testing.assert_close(losses, expected)
        losses.backward(scales)

    with FlopCounterMode(display=False) as counter:
        assert keeps == (largest_tensor(run) > 0.26 * tokens * len(rows))
    # Products for the logits, and the input's gradient; for the weight's; and for the logits again.
    assert counter.get_total_flops() == 2 * tokens * rows.numel() * (2 + is_trained + (is_trained and not keeps))
    torch.distributed.all_reduce(ours.grad)
    torch.testing.assert_close(ours.grad, hidden.grad)
    torch.testing.assert_close(rows.grad, weight.grad.chunk(2)[group.rank()] if is_trained else None)


@in_ranks()
def test_a_decoder_makes_its_logits_whole_only_without_labels():
    import torch

    model, tokens = built("llm", "tiny-tied"), torch.randint(320, (2, 128))
    with torch.no_grad():
        logits, losses = model(tokens, None, None), model(tokens, None, None, labels=tokens)
    torch.testing.assert_close(
        losses, torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")
    )
    model.module.decoder.layers = torch.nn.ModuleList()  # whose MLPs are wider than the twin's vocabulary
    assert largest_tensor(lambda: model(tokens, None, None, labels=tokens).sum().backward()) <= logits.numel() / 2


@pytest.mark.parametrize("share", [0, 0.2])
@in_ranks()
def test_tokens_that_are_not_trained_on_get_no_logits(share):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    head = built("llm").module.output_layer
    hidden, labels = torch.randn(128, 2, head.input_size, requires_grad=True), torch.randint(320, (2, 128))
    mask, wanted = torch.rand(2, 128) < share, (hidden, head.weight)
    plain = torch.nn.functional.cross_entropy((hidden @ head.weight.T).permute(1, 2, 0), labels, reduction="none")
    head.trained = mask.numpy()
    with FlopCounterMode(display=False) as counter:
        losses = head(hidden, labels=labels)
    assert counter.get_total_flops() == 2 * 64 * head.weight.numel()  # of 256 tokens
    ours, theirs = ([each * mask, *torch.autograd.grad((each * mask).sum(), wanted)] for each in (losses, plain))
    torch.testing.assert_close(ours, theirs)


def plain_attention(query, key, value, allowed):
    """Over [token, head, channel], with the whole matrix of scores."""
    import torch

    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhc,khc->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khc->qhc", scores.masked_fill(~allowed, -torch.inf).softmax(2), value).flatten(1)


@pytest.mark.parametrize("kind", ["causal", "segments", "past"])
@in_ranks()
def test_attention_is_the_plain_one_with_no_repeated_keys_and_no_matrix(kind):
    import numpy
    import torch
    from megatron.core.transformer.enums import AttnMaskType

    from recipes.backend.kernels.attention import Attention, Segments
    from recipes.backend.kernels.fused_attention import attend_to_past

    attention = Attention(SimpleNamespace(softmax_scale=None, context_parallel_size=1), AttnMaskType.causal)
    query, key, value = (torch.randn(96, 1, heads, 8) for heads in (4, 2, 2))
    sets, allowed = numpy.random.default_rng(0).integers(5, size=96), torch.ones(96, 96).tril().bool()
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        if kind == "past":
            found = attend_to_past(query[32:], key, value, None)
        else:
            found = attention(query, key, value, Segments.of(sets) if kind == "segments" else None)
    allowed = torch.from_numpy(sets == sets[:, None]) if kind == "segments" else allowed
    torch.testing.assert_close(
        found[:, 0], plain_attention(query[:, 0], key[:, 0], value[:, 0], allowed)[-len(found) :]
    )
    (kernel,) = (event for event in profile.events() if event.name.endswith("flash_attention_for_cpu"))
    assert [shape[1] for shape in kernel.input_shapes[:3]] == [4, 2, 2]
    assert max(event.self_cpu_memory_usage for event in profile.events() if event is not kernel) < 4 * 64 * 96


@in_ranks()
def test_grouped_experts_are_megatrons_loop_in_two_products():
    import torch
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec

    ours = built("llama4", text_only=True).module.decoder.layers[1].mlp
    loop, parts = LocalSpecProvider().grouped_mlp_modules(False, False)
    theirs = MoELayer(ours.config, MoESubmodules(ModuleSpec(loop, submodules=parts), ours.submodules.shared_experts), 2)
    theirs.router, theirs.shared_experts = ours.router, ours.shared_experts
    ours.router.weight.data[2] = ours.router.weight.data[:2].mean(dim=0)  # so that expert 2 gets no token
    for name in ("linear_fc1", "linear_fc2"):
        for expert, rows in zip(theirs.experts.local_experts, getattr(ours.experts, name).weight.chunk(4), strict=True):
            getattr(expert, name).weight.data.copy_(rows)
    tokens, gradient = torch.randn(2, 50, 2, 64)
    with torch.profiler.profile() as profile:
        found, _ = ours(tokens)
    expected, _ = theirs(tokens)
    assert [event.name for event in profile.events()].count("aten::_grouped_mm") == 2
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-4)
    torch.autograd.backward([found, expected], [gradient, gradient])
    of_each = [expert.linear_fc1.weight.grad for expert in theirs.experts.local_experts]
    assert [bool(each.any()) for each in of_each] == [True, True, False, True]
    torch.testing.assert_close(ours.experts.linear_fc1.weight.grad, torch.cat(of_each), atol=1e-6, rtol=1e-4)


def with_megatrons_step(model, trainer):
    from nemo.lightning import MegatronOptimizerModule

    from recipes.backend.callbacks.steps import StepRecorder
    from tests.ranks import Run

    del trainer.optimizers[0].mcore_optimizer.step
    model.optim.__class__, steps = MegatronOptimizerModule, []
    trainer.callbacks.append(StepRecorder(steps.append))
    return lambda: Run(steps, {})


@pytest.mark.parametrize(
    "options", [{"clip_grad": 0.1, "weight_decay": 5}, {"clip_grad": 0, "precision": "bf16"}], ids=str
)
def test_the_fused_step_is_megatrons(options):
    recipe = recipe_of("llm", num_gpus=1, max_steps=4, **options)
    assert_same_training(
        trained(recipe), probed(recipe, with_megatrons_step), rel=1e-3 if "precision" in options else 1e-5
    )


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases([([LANGUAGE[0]], {}), ([LANGUAGE[0]], {"distributed_optimizer": False}), ([LANGUAGE[0]], {"tp": 2})])
    + cases([([FLUX], {"fsdp_double_buffer": True})]),
)
def test_bf16_gradients_train_as_fp32_ones_do(family, model, layout):
    shared = {"precision": "bf16", "max_steps": 3}
    run = trained(recipe_of(family, model, **shared, **layout, grad_precision="bf16"))
    reference = trained(recipe_of(family, model, **shared, num_gpus=1))
    assert (run.effective["grad_precision"], reference.effective["grad_precision"]) == ("bf16", "fp32")
    assert_same_training(run, reference, rel=5e-3)


def gradient_bytes(model, trainer):
    """What the gradients take as the last forward pass ends, and after its step."""

    def held():
        gradients = [weight.main_grad for weight in model.parameters() if weight.requires_grad]
        return sum(each.nbytes for each in gradients if each is not None)

    during = []
    model.module.register_forward_hook(lambda *_: during.append(held()))
    return lambda: (during[-1], held())


def with_a_buffer(recipe):
    from pathlib import Path

    with mock.patch("recipes.backend.optim.step.drop_gradient_buffer"):
        return train_in(Path(), recipe)


ONE_BATCH = {"precision": "bf16", "num_gpus": 1, "micro_batch_size": 2, "global_batch_size": 2, "max_steps": 3}


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases([([("llm", "tiny-tied"), ("diffusion", "tiny-wan2.2-14b")], {"ema": 0.9}), ([FLUX], {"finetune": "full"})])
    + cases([([LANGUAGE[0]], {"optimizer": "muon", "distributed_optimizer": False})]),
)
def test_one_rank_with_one_micro_batch_trains_to_the_bit_without_a_buffer(family, model, options):
    recipe = recipe_of(family, model, **ONE_BATCH, **options)
    run, (reference,) = trained(recipe), on_ranks(1, with_a_buffer, recipe)
    assert run.losses == reference.losses and run.grad_norms == pytest.approx(reference.grad_norms, rel=1e-6)


@pytest.mark.parametrize(("batch", "each"), [(2, (0, 2)), (4, (4, 4))])
def test_only_gradients_that_are_summed_take_a_buffer(batch, each):
    recipe = recipe_of("llm", **ONE_BATCH | {"global_batch_size": batch})
    assert probed(recipe, gradient_bytes) == tuple(size * recipe.architecture.parameters for size in each)


@in_ranks()
def test_a_process_builds_one_librarys_layers():
    from recipes import RecipeError
    from recipes.backend import stack
    from recipes.backend.kernels import layers

    with pytest.raises(RecipeError, match="already put torch's layers in its place"):
        stack.choose_layers("te")
    for asked, is_installed, takes_torchs in [
        ("te", True, False),
        ("torch", True, True),
        (None, True, False),
        (None, False, True),
    ]:
        stack._library = None
        with (
            mock.patch.object(layers, "has_transformer_engine", return_value=is_installed),
            mock.patch.object(layers, "local_layers") as patch,
        ):
            stack.choose_layers(asked)
        assert patch.apply.called == takes_torchs


@in_ranks()
def test_offload_gives_interleaved_views_back_as_they_were():
    import torch

    from recipes.backend.transforms.offload import Offloader

    loaded = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *views):
            ctx.save_for_backward(*views)
            return sum(views)

        @staticmethod
        def backward(ctx, gradient):
            loaded.extend(ctx.saved_tensors)
            return (gradient,) * 3

    qkv = torch.randn(5, 3, 4, requires_grad=True)
    block = torch.nn.Module()
    block.forward = Kernel.apply
    Offloader([block], 1)
    block(*qkv.unbind(1)).sum().backward()
    assert [(each.stride(), each.storage_offset()) for each in loaded] == [((12, 1), start) for start in (0, 4, 8)]
    assert len({each.untyped_storage().data_ptr() for each in loaded} - {qkv.data_ptr()}) == 1
    assert torch.stack(loaded, dim=1).equal(qkv)


@in_ranks()
def test_the_last_offloaded_block_comes_back_while_the_next_one_runs_backward():
    import torch

    from recipes.backend.transforms.offload import Offloader

    blocks = [torch.nn.Sigmoid() for _ in range(3)]
    offloader = Offloader(blocks, 1)
    between = blocks[0](torch.ones(3, requires_grad=True))
    visit, are_back = offloader.last, []
    assert visit.leaving
    last = blocks[2](blocks[1](between))
    assert not visit.leaving
    for each in (last, between):
        each.register_hook(lambda gradient: are_back.append(visit.is_back))
    last.sum().backward()
    assert are_back == [False, True]


@in_ranks()
def test_the_schedule_is_told_to_capture_cuda_graphs():
    from recipes.backend.models.base import make_model
    from tests.ranks import claim_transformer_engine_version

    claim_transformer_engine_version()
    for family in ("llm", "neva"):
        configs = [make_model(recipe_of(family, gpu="h100", cuda_graphs=each)).config for each in (False, True)]
        assert [config.cuda_graph_impl for config in configs] == ["none", "local"]
