"""Llama 4's presets, and its own rules."""

from dataclasses import replace

from recipes.models.llama4 import ATTENTION_CHUNK, Llama4
from recipes.models.transformer import Stack
from recipes.spec.data import TextOrConversations
from recipes.spec.family import Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for


@rule_for(Llama4)
def attention_chunk(plan: Plan[Llama4, TextOrConversations]) -> Findings:
    """Llama 4's sequence fits one chunk of attention. NeMo cuts longer ones, but not their rotary embedding."""
    if (length := plan.data.seq_length) > ATTENTION_CHUNK:
        yield f"--seq-length {length} is more than one chunk of {ATTENTION_CHUNK}", use(seq_length=ATTENTION_CHUNK)


@rule_for(Llama4)
def patch_weights(plan: Plan[Llama4, TextOrConversations]) -> Findings:
    """Llama 4's vision tower reads its patch weights past the hook that waits for an overlapped gather."""
    if plan.architecture.vision and plan.communication.overlap_param_gather and not plan.sharding.fsdp:
        yield "--overlap-param-gather could train the vision tower on stale weights", use(overlap_param_gather=False)


@rule_for(Llama4)
def tiles(plan: Plan[Llama4, TextOrConversations]) -> Findings:
    """Only the images of --data are cut into tiles."""
    if plan.was_given("max_tiles") and not (plan.data.path and plan.architecture.vision):
        yield "--max-tiles has no effect without images in --data", drop("max_tiles"), "data"


def vit(layers: int, hidden: int, heads: int) -> Stack:
    return Stack(layers, hidden, 4 * hidden, heads, heads, gated=False, bias=True, layer_norm=True)


SCOUT = Llama4(Stack(layers=48, hidden=5120, ffn=16384, heads=40, kv_groups=8), 202_048, vit(34, 1408, 16))
SHARED = {
    "tokenizer": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "global_batch_size": 1024,
    "tp": 4,
    "lr": 3e-4,
    "weight_decay": 0.1,
}
PRESETS = (
    Preset(
        "llama4-scout",
        "16 experts in every block",
        SCOUT,
        SHARED | {"num_gpus": 256, "ep": 16},
        twin="tiny",
        published="meta-llama/Llama-4-Scout-17B-16E-Instruct",
    ),
    Preset(
        "llama4-maverick",
        "128 experts in every other block",
        replace(SCOUT, experts=128, dense_every_other=True, long_context=False),
        SHARED | {"num_gpus": 512, "ep": 128},
        twin="tiny",
        published="meta-llama/Llama-4-Maverick-17B-128E-Instruct",
    ),
    twin_preset(
        "tiny",
        "three vision blocks, two dense blocks and two with four experts",
        Llama4(
            Stack(layers=4, hidden=64, ffn=192, heads=4, kv_groups=2),
            320,
            vit(3, 32, 2),
            experts=4,
            expert_ffn=96,
            dense_every_other=True,
            image_size=112,
            adapter_size=64,
        ),
        seq_length=128,
    ),
)
