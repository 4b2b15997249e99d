"""The flags of torchrun, sbatch and diffusers' scripts are taken where they mean what ours do, and else explained."""

import pytest

from recipes import RecipeError, flux
from tests.helpers import dry_run

FLUX = "flux --model flux-dev"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--nnodes=2 --nproc_per_node=4", "--num-gpus 8 --gpus-per-node 4"),
        ("--nproc-per-node 4", "--num-gpus 4 --gpus-per-node 4"),
        ("--nodes 2 --gpus-per-node 8", "--num-gpus 16 --gpus-per-node 8"),
        ("--nodes 4 --ntasks 16", "--num-gpus 16 --gpus-per-node 4"),
        (
            "-N 2 --gres=gpu:h100:8 -A a -J j --time 1:00:00",
            "--num-gpus 16 --gpus-per-node 8 --account a --job-name j --time-limit 1:00:00",
        ),
        ("--mem=0 --exclusive", "--sbatch mem=0;exclusive"),
        ("--resolution 512", "--height 512 --width 512"),
        ("--train_batch_size 2", "--micro-batch-size 2 --per-device-batch-size 2"),
        ("--gradient_accumulation_steps 4 --train_batch_size=2", "--micro-batch-size 2 --per-device-batch-size 8"),
        ("--train_batch_size 2 --global-batch-size 32", "--micro-batch-size 2 --global-batch-size 32"),
        (
            "--learning_rate 2e-5 --lr_scheduler cosine --lr_warmup_steps 5",
            "--lr 2e-5 --lr-schedule cosine --warmup-steps 5",
        ),
        ("--gradient_checkpointing --max_train_steps 7", "--recompute full --max-steps 7"),
        ("--finetune lora --rank 4 --lora_alpha 4", "--finetune lora --lora-rank 4 --lora-alpha 4"),
        ("--mixed_precision no --max_sequence_length 256", "--precision fp32 --text-length 256"),
    ],
)
def test_their_flags_give_the_plan_that_ours_do(theirs, ours):
    report, expected = dry_run(f"{FLUX} {theirs}").json, dry_run(f"{FLUX} {ours}").json
    assert report["faults"] == [] and (report["plan"], report["sbatch"]) == (expected["plan"], expected["sbatch"])


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (f"{FLUX} --nodes 2", "--num-gpus"),
        (f"{FLUX} --nnodes 1:4 --nproc-per-node 8 --num-gpus 8", "--num-gpus"),
        (f"{FLUX} --batch_size 8", "did you mean --global-batch-size?"),
        (f"{FLUX} --master_port 29500", "drop --master_port"),
        (f"{FLUX} --report_to all", "did you mean --wandb?"),
        ("llm --resolution 512", "--help"),
    ],
)
def test_a_flag_with_no_equal_is_explained_by_its_meaning(line, fix):
    (fault,) = dry_run(line).json["faults"]
    assert fault["rule"] == "usage" and fix in fault["fix"]


def test_a_number_of_nodes_ends_in_a_command_for_as_many():
    assert dry_run(f"{FLUX} --nodes 3").json["command"].endswith("--num-gpus 24 --dry-run --json --gpus-per-node 8")


@pytest.mark.parametrize("line", ["--learning_rate 1e-4 --lr 2e-4", "--nodes 2 --gpus-per-node 8 --num-gpus 8"])
def test_their_flag_cannot_overrule_ours(line):
    assert dry_run(f"{FLUX} {line}").rules == ["repeated"]


def test_keys_and_keywords_are_suggested_by_meaning():
    assert dry_run(f"{FLUX} --set learning_rate=1").json["faults"][0]["fix"] == "did you mean lr?"
    with pytest.raises(RecipeError, match="did you mean num_gpus"):
        flux.pretrain_recipe(nodes=2)
