"""No option without effect: changing one changes what is built or submitted, or is refused."""

import re

import pytest

from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from recipes.checks import faults_of
from recipes.spec.family import find_family
from recipes.spec.features.custom import Custom
from recipes.spec.features.recording import SAMPLE_OPTIONS
from recipes.spec.features.saving import Saving
from recipes.spec.options import options_of
from tests.helpers import FAMILIES, FULL_PRESETS, TWINS, recipe_of
from tests.ranks import claim_transformer_engine_version, on_ranks

# What an option needs around it before it can have an effect.
CONTEXT = {
    "vp": {"pp": 2},
    "sequence_parallel": {"tp": 2},
    "tp_comm_overlap": {"tp": 2, "precision": "bf16"},
    "double_buffer_pool": {"fsdp_double_buffer": True},
    "fp8_recipe": {"precision": "fp8"},
    "keep_fp8_transpose_cache": {"precision": "fp8", "fsdp": True},
    "per_device_batch_size": {"global_batch_size": None},
    "grad_precision": {"precision": "bf16"},
    "lora_rank": {"finetune": "lora"},
    "lora_alpha": {"finetune": "lora"},
    "lora_targets": {"finetune": "lora"},
    "lora_dropout": {"finetune": "lora"},
    "lora_separate": {"finetune": "lora"},
    "lora_split_output": {"finetune": "lora"},
    "quantize": {"finetune": "lora"},
    "swap_blocks": {"finetune": "lora"},
    "keep_best": {"val_fraction": 0.5},
    "wandb_project": {"wandb": True},
    "wandb_name": {"wandb": True},
    "memory_profile_dir": {"memory_profile": True},
    "profile_steps": {"torch_profile": True},
    "profile_start": {"torch_profile": True},
    "profile_stop": {"torch_profile": True},
    "profile_ranks": {"torch_profile": True},
}
# A value for the options whose kind suggests none.
VALUES = {"gpu": "gb200", "gpus_per_node": 4, "frames": 9, "min_lr": 1e-5, "freeze": "vision", "warmup_steps": 3}
VALUES |= {"fsdp_shard_size": 2, "profile_steps": "2-3", "profile_ranks": "1"}
VALUES |= {"ema": 0.9, "lora_dropout": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9, "lr_schedule": "linear"}
VALUES |= {"max_image_tokens": 16}
VALUES |= {"lora_tokens": "1", "warmup_ratio": 0.5, "max_tokens": 10**6}
VALUES |= {"recompute": "full", "sample_prompt": "a cat", "per_device_batch_size": 3}
VALUES["finetune"] = "lora"  # "full" changes defaults that twins pin, so it has a test of its own
# These two decide whether a plan is refused, and test_rules.py shows that they do.
CHECKS_ONLY = {"gpu_memory_gb", "memory_check"}
# This chooses the classes that a process builds, and test_kernels.py shows that it does.
FOR_THE_PROCESS = {"kernels"}
# These name files that are loaded, and test_data.py shows that training follows what is in them.
LOADED = {"encoders", "tokenizer", "image_folder", "hf_tokenizer", "chat_template"}
# These act on chats and plain text, and test_templates.py and test_migration.py show how.
LOADED |= {"start_token", "family_markup", "pad_to_length"}
# test_objectives.py trains with each of these.
OF_THE_STEP = {"objective", "zero_snr", "flow_shift", "timesteps"}
# test_sampling.py trains with each of these.
SAMPLING = set(SAMPLE_OPTIONS)
# test_sizes.py and test_customize.py train with each of these.
CUSTOM = {option.name for option in options_of(Custom)}
# test_resume.py and test_published.py train with each of these.
SAVING = {option.name for option in options_of(Saving)} | {"lora_tokens"}
# test_pipelines.py and test_text_encoders.py train with each of these.
LOADED |= {"control_data", "train_text_encoder"}
# tests/launching/test_hangs.py runs with this.
WATCHING = {"hang_minutes"}
# These are refused on synthetic batches. The tests of data, packing, buckets, caches, validation and DPO use them.
NEED_DATA = {"encoded", "epochs", "val_data", "val_fraction", "val_every", "buckets", "max_tiles", "dpo_beta", "pack"}
NEED_DATA |= {"references", "data_encoding", "data_check", "quantize_encoders", "caption_dropout", "encode_once"}
NEED_DATA |= {"skip_bad"}
ELSEWHERE = NEED_DATA | WATCHING | CHECKS_ONLY | FOR_THE_PROCESS | LOADED | OF_THE_STEP | SAMPLING | SAVING


def other_value(option, current):
    if option.name in VALUES:
        return VALUES[option.name]
    if option.kind is bool:
        return not current
    if option.choices:
        return next(choice for choice in option.choices if choice != current)
    return "other" if option.kind is str else 2 * current if current else 1


def built(recipe):
    """Everything that a worker makes from a recipe, as text. The network is built on one rank."""
    from pathlib import Path
    from unittest import mock

    import torch

    from launchers.slurm.script import sbatch_script
    from recipes.backend.callbacks.optional import make_callbacks, make_loggers
    from recipes.backend.data.module import RecipeData, collate
    from recipes.backend.models.base import make_model
    from recipes.backend.strategy import make_optimizer, make_precision, make_strategy

    model, optimizer = make_model(recipe), make_optimizer(recipe)
    extras = [*make_callbacks(recipe, Path()), *make_loggers(recipe, Path(), "id")]
    objects = [make_strategy(recipe), make_precision(recipe), optimizer.config, optimizer.lr_scheduler, *extras]
    data = RecipeData(recipe, model.samples, model.noise, model.sequence_length)
    # A callback that holds the options themselves shows nothing by that.
    found = [
        {name: value for name, value in vars(each).items() if name not in ("plan", "records")}
        for each in (*objects, data.data_sampler, model.config)
    ]
    found += [[each.records.profiles(rank) for rank in range(2)] for each in extras if hasattr(each, "session")]
    found += [optimizer.rule.name, optimizer.offloads, optimizer.ema]
    found += [data.processes, sbatch_script(recipe, Cluster(), Launch()), collate([model.samples()[0]])]
    layout = recipe.parallelism
    if layout.replica_size * layout.expert_replica_size == 1 and not recipe.needing("transformer_engine"):
        with torch.device("meta"), mock.patch("recipes.backend.models.base.Swapper"):
            model.initialize, model.is_loaded = lambda *args: None, True
            model.configure_model()
        found += [model.module.config.pool_all_blocks, [len(tower.swapped) for tower in model.towers]]
        for name, module in model.module.named_modules():
            weights = [(weight.shape, weight.requires_grad) for weight in module.parameters(recurse=False)]
            found.append(
                (
                    name,
                    weights,
                    type(module).__name__,
                    getattr(module.forward, "func", type(module.forward)),
                    getattr(module, "alpha", getattr(module, "scale", 0)),
                    getattr(module, "p", 0),  # of a dropout
                )
            )
    return re.sub(r"0x[0-9a-f]+", "", repr(found))


def without_effect(pairs, folder):
    import os

    import torch
    from megatron.core import parallel_state

    os.chdir(folder)
    claim_transformer_engine_version()
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    seen = {recipe: built(recipe) for recipe in {recipe for _, *both in pairs for recipe in both}}
    assert built(pairs[0][1]) == seen[pairs[0][1]], "the same recipe must give the same text"
    return [name for name, before, after in pairs if seen[before] == seen[after]]


@pytest.fixture(scope="module")
def accepted(tmp_path_factory, real_data):
    """For each twin, the options that it accepts another value of, each with the recipes before and after."""
    folder = tmp_path_factory.mktemp("options")
    (folder / "nccl.yaml").write_text("dp: {max_ctas: 8}")

    def changes(family, model):
        files = {"data": real_data(family, model), "nccl_communicator_config": folder / "nccl.yaml"}
        options = find_family(family).options
        for name in sorted(options.keys() - CUSTOM - ELSEWHERE):
            base = {"gpu": "h100", "num_gpus": 16, "global_batch_size": 32} | CONTEXT.get(name, {})
            base |= {} if name == "compile" else {"compile": False}  # which would take its time to set up
            base |= {"data": files["data"]} if name == "trigger" else {}
            before = recipe_of(family, model, **base)
            value = files.get(name) or other_value(options[name], before.settings[name])
            after = recipe_of(family, model, **base | {name: value})
            assert before.settings[name] != after.settings[name]
            is_all = name == "lora_targets" and not any(group.adapted.mlp for group in before.architecture.groups)
            if not faults_of(after) and not is_all:
                yield name, before, after

    return {twin: list(changes(*twin)) for twin in TWINS}


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_every_option_of_a_recipe_has_an_effect_or_is_refused(tmp_path, accepted, family, model):
    options = find_family(family).options
    assert len(accepted[family, model]) > len(options.keys() - ELSEWHERE) / 2
    assert on_ranks(1, without_effect, accepted[family, model], tmp_path) == [[]]


def test_no_option_escapes_that_test_by_being_refused_for_every_twin(accepted):
    tried = {name for changes in accepted.values() for name, *_ in changes}
    assert {name for family in FAMILIES for name in family.options} - CUSTOM - ELSEWHERE == tried


@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_full_fine_tuning_lowers_the_learning_rate(family, model):
    assert recipe_of(family, model, finetune="full").optimizer.lr < recipe_of(family, model).optimizer.lr
