"""Our rules against Megatron's own validation, on random plans."""

import random
from collections import Counter

from recipes.checks import faults_of
from recipes.spec.rules import RULES
from tests.helpers import FULL_PRESETS, ROOT, recipe_of
from tests.ranks import claim_transformer_engine_version, on_ranks

PLANS = 3000
SIZES = [1] * 12 + [2] * 4 + [3, 4, 4, 5, 8, 16]


def random_recipe(rng):
    family, model = rng.choice(FULL_PRESETS)
    options = {name: rng.choice(SIZES) for name in ("tp", "pp", "cp", "vp", "ep", "etp") if rng.random() < 0.35}
    choices = {
        "num_gpus": [1, 4, 8, 8, 16, 24, 64, 256, 320],
        "micro_batch_size": [1, 2, 3],
        "global_batch_size": [1, 24, 64, 100, 1024, 3840],
        "recompute": ["full", "selective"],
        "offload_layers": [1, 200],
        "precision": ["fp32", "fp8"],
        **{name: [True, False] for name in ("fsdp", "sequence_parallel", "cuda_graphs", "te_activation")},
    }
    options |= {
        name: rng.choice(values)
        for name, values in choices.items()
        if rng.random() < (0.5 if name == "num_gpus" else 0.15)
    }
    return recipe_of(family, model, memory_check=False, **options)


def megatrons_objection(recipe):
    """Built from the recipe's numbers alone, with none of our backend."""
    import torch
    from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator
    from megatron.core.parallel_state import RankGenerator
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.utils import divide

    layout, model, memory, world = recipe.parallelism, recipe.architecture, recipe.memory, recipe.hardware.num_gpus
    stack = getattr(model, "text", None)
    experts, expert_ffn = model.expert_dimensions() or (None, None)
    recompute = {"recompute_granularity": memory.recompute} if memory.recompute != "none" else {}
    recompute |= {"recompute_method": "block", "recompute_num_layers": 1} if memory.recompute == "full" else {}
    try:
        dp = divide(world, layout.tp * layout.pp * layout.cp)
        expert_dp = divide(world, (layout.etp if experts else layout.tp) * layout.ep * layout.pp)
        for tp, ep, cp, copies in (
            (layout.tp, 1, layout.cp, dp),
            (layout.etp if experts else layout.tp, layout.ep, 1, expert_dp),
        ):
            assert RankGenerator(tp, ep, copies, layout.pp, cp, "tp-cp-ep-dp-pp").world_size == world
        ConstantNumMicroBatchesCalculator(recipe.batch.global_batch_size, recipe.batch.micro_batch_size, dp, False, 1)
        heads = stack.heads if stack else getattr(model, "heads", 1)
        config = TransformerConfig(
            num_layers=stack.layers if stack else sum(group.blocks for group in model.weights()),
            hidden_size=128 * heads,
            num_attention_heads=heads,
            num_query_groups=stack.kv_groups if stack else heads,
            num_moe_experts=experts,
            moe_ffn_hidden_size=expert_ffn,
            add_bias_linear=False,
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=layout.vp if layout.vp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp if experts else None,
            sequence_parallel=layout.sequence_parallel,
            pipeline_dtype=torch.bfloat16,
            cuda_graph_impl="local" if recipe.kernels.cuda_graphs else "none",
            **recompute,
        )
        get_num_layers_to_build(config, vp_stage=0, pp_rank=0)
    # With EP and TP but no sequence parallelism, Megatron 0.15 means to warn, and has not imported `warnings`.
    except (AssertionError, ValueError, RuntimeError, NameError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def compare():
    from recipes.backend.models.base import make_model
    from recipes.backend.strategy import make_strategy

    claim_transformer_engine_version()
    rng, verdicts, missed, stricter = random.Random(0), Counter(), [], set()
    for _ in range(PLANS):
        recipe = random_recipe(rng)
        ours, theirs = {fault.rule for fault in faults_of(recipe)}, megatrons_objection(recipe)
        verdicts[bool(ours), bool(theirs)] += 1
        if not ours and not theirs:
            try:  # NeMo's own configs, and its strategy, with their checks
                make_strategy(recipe).connect(make_model(recipe))
            except Exception as error:
                theirs = repr(error)
        if theirs and not ours:
            missed.append((recipe.model, recipe.parallelism, recipe.memory, theirs))
        if ours and not theirs:
            stricter |= ours
    return verdicts, missed, stricter


def test_nothing_that_we_accept_is_rejected_by_megatron():
    ((verdicts, missed, stricter),) = on_ranks(1, compare)
    assert missed[:5] == []
    assert min(verdicts[False, False], verdicts[True, True]) > PLANS / 5
    # Where we refuse more, the rule is documented.
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert stricter <= {rule.name for rule in RULES} and all(f"| `{name}` |" in reference for name in stricter)
    assert "devices" not in stricter
