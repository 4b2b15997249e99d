"""Seeded combinations of flags that the checks accept, for the tiny models."""

from random import Random

from recipes import RecipeError
from recipes.checks import faults_of
from recipes.spec.family import find_family
from tests.helpers import TWINS, recipe_of

# Each flag, the share of combinations that try it, and its values.
FLAGS = {
    "gpu": (0.2, ["a100", "rtx-4090", "b200", "rtx-5090"]),
    "hidden_size": (0.3, [128]),
    "seq_length": (0.3, [256]),
    "num_gpus": (0.8, [2]),
    "tp": (0.2, [2]),
    "pp": (0.2, [2]),
    "vp": (0.2, [2]),
    "cp": (0.2, [2]),
    "ep": (0.2, [2]),
    "fsdp": (0.2, [True]),
    "fsdp_double_buffer": (0.25, [True]),
    "double_buffer_pool": (0.15, ["megatron"]),
    "nccl_ub": (0.2, [True]),
    "distributed_optimizer": (0.1, [False]),
    "overlap_grad_reduce": (0.1, [False]),
    "overlap_param_gather": (0.2, [True]),
    "tp_comm_overlap": (0.3, [True]),
    "precision": (0.9, ["bf16", "bf16", "fp8"]),
    "grad_precision": (0.15, ["bf16"]),
    "kernels": (0.3, ["te", "torch"]),
    "fp8_recipe": (0.5, ["cs", "ss", "mxfp8"]),
    "keep_fp8_transpose_cache": (0.3, [True]),
    "cuda_graphs": (0.15, [True]),
    "te_op_fuser": (0.1, [True]),
    "te_activation": (0.1, [True]),
    "fp8_activation_input": (0.1, [True]),
    "micro_batch_size": (0.3, [2]),
    "recompute": (0.25, ["full", "selective"]),
    "offload_layers": (0.1, [1]),
    "finetune": (0.35, ["lora", "lora", "full"]),
    "lora_separate": (0.3, [True]),
    "lora_dropout": (0.3, [0.1]),
    "freeze": (0.15, ["vision", "language"]),
    "quantize": (0.4, ["nf4", "int8", "fp8"]),
    "swap_blocks": (0.4, [3]),
    "offload_optimizer": (0.1, [True]),
    "optimizer": (0.2, ["adamw8bit", "muon"]),
    "ema": (0.1, [0.9]),
    "data": (0.6, [True]),
    "pack": (0.4, [True]),
    "buckets": (0.3, [True]),
    "val_fraction": (0.4, [0.25]),
    "sample_prompt": (0.25, ["a cat"]),
    "memory_profile": (0.05, [True]),
}


def combination(seed, real_data, compiled_share=0.0):
    """A family, a tiny model and its options. Flags are added one by one, and each stays if the checks accept it."""
    random = Random(seed)
    family, model = random.choice(TWINS)
    options = {"gpu": "h100", "num_gpus": 1, "max_steps": 3, "compile": False}
    for name, (share, values) in FLAGS.items():
        is_tried, value = random.random() < share, random.choice(values)
        more = {"data": real_data(family, model)} if name == "data" else {name: value}
        more |= {"sample_steps": 2} if name == "sample_prompt" else {}
        if is_tried and name in find_family(family).options and _is_accepted(family, model, options | more):
            options |= more
    if random.random() < compiled_share:
        del options["compile"]
    return family, model, options


def _is_accepted(family, model, options):
    try:
        return not faults_of(recipe_of(family, model, **options))
    except RecipeError:
        return False
