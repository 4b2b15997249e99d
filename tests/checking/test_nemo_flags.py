"""The command lines of NeMo's performance scripts, and the layouts that NVIDIA recommends there."""

import pytest

from tests.helpers import dry_run, faults, recipe_of

BASE = "llm --model llama3-70b -a A"
# NeMo's short flag, its long flag, a value, and the same in our words.
PAIRS = [
    ("-p", "--partition", "P", "--partition P"),
    ("-t", "--time_limit", "00:30:00", "--time-limit 00:30:00"),
    (None, "--additional_slurm_params", "mem=0;exclusive", "--sbatch mem=0 --sbatch exclusive"),
    ("-i", "--container_image", "image", "--container-image image"),
    ("-i x -cm", "-i x --custom_mounts", "/a:/a,/b:/b", "-i x --mounts /a:/a --mounts /b:/b"),
    ("-nh", "--nemo_home", "/nemo", "--env NEMO_HOME=/nemo"),
    ("-vb", "--enable_vboost", "", "--vboost"),
    ("-g", "--gpu", "B200", "--gpu b200"),
    ("-ng", "--num_gpus", "128", "--num-gpus 128"),
    ("-gn", "--gpus_per_node", "4", "--gpus-per-node 4"),
    ("-mb", "--micro_batch_size", "2", "--micro-batch-size 2"),
    ("-gb", "--global_batch_size", "256", "--global-batch-size 256"),
    ("-ms", "--max_steps", "50", "--max-steps 50"),
    ("-tp", "--tensor_parallel_size", "8", "--tp 8"),
    ("-pp", "--pipeline_parallel_size", "8", "--pp 8"),
    ("-cp", "--context_parallel_size", "1", "--cp 1"),
    ("-vp", "--virtual_pipeline_parallel_size", "5", "--vp 5"),
    ("--model=llama4-scout -ep", "--model=llama4-scout --expert_parallel_size", "8", "--model=llama4-scout --ep 8"),
    (
        "--model=llama4-scout -et",
        "--model=llama4-scout --expert_tensor_parallel_size",
        "1",
        "--model=llama4-scout --etp 1",
    ),
    ("-fsdp", "--use_mcore_fsdp", "True", "--fsdp"),
    ("-fsdp_db", "--use_fsdp_double_buffer", "", "--fsdp-double-buffer"),
    ("-ubr", "--use_user_buffer_registration", "y", "--nccl-ub"),
    ("-sharp", "--use_sharp", "1", "--sharp"),
    ("-c", "--compute_dtype", "fp8", "--precision fp8"),
    ("-c fp8 -fr", "-c fp8 --fp8_recipe", "cs", "--precision fp8 --fp8-recipe cs"),
    ("-cg", "--cuda_graphs", "t", "--cuda-graphs"),
    (None, "-fsdp -c fp8 --keep_fsdp_fp8_transpose_cache", "yes", "--fsdp -c fp8 --keep-fp8-transpose-cache"),
    (None, "--use_te_op_fuser", "true", "--te-op-fuser"),
    (None, "--use_te_act_func", "true", "--te-activation"),
    (None, "--act_func_fp8_input_store", "true", "--fp8-activation-input"),
    ("-rl", "--recompute_layers", "2", "--recompute full --recompute-layers 2"),
    ("-rm", "--recompute_modules", "core_attn mlp", "--recompute selective"),
    ("-ol", "--activation_offload_layers", "2", "--offload-layers 2"),
    ("-f", "--finetuning", "sft", "--finetune full"),
    (None, "--use_hf_tokenizer", "", "--hf-tokenizer"),
    ("-nlay", "--num_layers", "40", "--num-layers 40"),
    ("-hs", "--hidden_size", "4096", "--hidden-size 4096"),
    ("-en -pss", "-en --profiling_start_step", "4", "--nsys --profile-start 4"),
    ("-en -pso", "-en --profiling_stop_step", "9", "--nsys --profile-stop 9"),
    ("-ms 1 -cps", "-ms 1 --checkpoint_save", "true", "--max-steps 1 --save"),
    ("-en", "--enable_nsys", "", "--nsys"),
    ("-em", "--enable_memory_profile", "", "--memory-profile"),
    ("-em -mp", "-em --memory_profile_out_path", "/out", "--memory-profile --memory-profile-dir /out"),
    ("-tb", "--tensorboard", "true", "--tensorboard"),
    ("-wd -wdk k -wdp", "--wandb --wandb_key k --wandb_prj_name", "p", "--wandb --wandb-project p"),
    ("-wd -wdj", "--wandb --wandb_job_name", "j", "--wandb --wandb-name j"),
]


def meaning(flags):
    report = dry_run(f"{'llama4 -a A' if 'llama4' in flags else BASE} {flags}").json
    assert report["faults"] == []
    return {name: value for name, value in report["plan"].items() if name != "origins"}, report["sbatch"]


@pytest.mark.parametrize(("short", "long", "value", "ours"), PAIRS, ids=[pair[1] for pair in PAIRS])
def test_nemos_flag_means_ours(short, long, value, ours):
    for nemo in filter(None, (short, long)):
        assert meaning(f"{nemo} {value}") == meaning(ours) != meaning("--model=llama4-scout" * ("llama4" in ours))


@pytest.mark.parametrize(
    "flags",
    [
        "-fsdp false",
        "-cg 0",
        "-ubr n",
        "--tensorboard=False",
        "--wandb no",
        "-et",
        "-ol 0",
        "-hf x -l /runs -d -dcdfr",
        "--detach",
    ],
)
def test_what_nemo_leaves_off_changes_nothing(flags):
    assert meaning(flags) == meaning("")


def test_no_layers_to_recompute_turn_it_off():
    assert recipe_of("diffusion", "wan-1.3b", recompute_layers=0).memory.recompute == "none"


def test_a_word_that_is_no_boolean_is_refused():
    assert dry_run(f"{BASE} -fsdp maybe").rules == ["value"]


def test_the_communicator_file_is_checked(tmp_path):
    (path := tmp_path / "nccl.yaml").write_text("dp:\n  max_ctas: 8\n")
    assert meaning(f"--nccl_communicator_config_path {path}")[0]["communication"]["nccl_communicator_config"] == str(
        path
    )
    path.write_text("dp-cp:\n  max_ctas: 8\ntp:\n  max_cta: 8\n")
    outcome = dry_run(f"{BASE} --nccl-communicator-config {path}")
    assert outcome.rules == ["communicator-file"] * 2 and "did you mean dp_cp?" in outcome.stderr


# For H100 in bf16, from scripts/performance/recommended_model_configs in NVIDIA's NeMo.
NAMES = ("num_gpus", "tp", "pp", "cp", "ep", "vp", "etp", "global_batch_size")
PUBLISHED = {
    ("llm", "llama3-8b"): (8, 1, 1, 2, 1, 1, 1, 128),
    ("llm", "llama3-70b"): (64, 4, 4, 2, 1, 2 * 5, 1, 128),  # twice their VP, for the memory of torch's kernels
    ("llama4", "llama4-scout"): (256, 4, 1, 1, 16, 1, 4, 1024),
    ("llama4", "llama4-maverick"): (512, 4, 1, 1, 128, 1, 4, 1024),
    ("neva", "neva-llama3-8b"): (8, 1, 1, 2, 1, 1, 1, 128),
    ("flux", "flux-dev"): (8, 1, 1, 1, 1, 1, 1, 64),
    ("vlm", "qwen25vl-7b"): (8, 1, 2, 1, 1, 1, 1, 64),
    ("vlm", "qwen25vl-32b"): (32, 4, 2, 1, 1, 1, 1, 64),
}


@pytest.mark.parametrize(("family", "model"), PUBLISHED)
def test_the_published_layout_is_the_default_and_is_accepted(family, model):
    layout = dict(zip(NAMES, PUBLISHED[family, model], strict=True))
    faster = {"cp": 1} if model.endswith("llama3-8b") else {}
    assert {name: recipe_of(family, model).settings[name] for name in NAMES} == layout | faster
    # Without FSDP, FLUX's state is 7.5 bytes a parameter: 89 GB.
    expected = ["state-fits"] if family == "flux" else []
    assert [fault.rule for fault in faults(family, model, fsdp=False, micro_batch_size=1, **layout)] == expected


@pytest.mark.parametrize(("family", "model"), PUBLISHED)
@pytest.mark.parametrize(
    ("gpu", "scale"), [("h100", 2), ("h100", 3), ("a100", 1), ("h200", 0.5), ("b200", 1), ("gb200", 0.5)]
)
def test_defaults_scale_to_other_sizes_and_gpus(family, model, gpu, scale):
    count, *_, batch = PUBLISHED[family, model]
    assert faults(family, model, gpu=gpu, num_gpus=int(count * scale)) == []
    assert recipe_of(family, model, gpu=gpu, num_gpus=int(count * scale)).batch.global_batch_size == batch * scale


def test_a_roomier_gpu_splits_a_replica_less():
    sizes = [recipe_of("llm", "llama3-70b", gpu=gpu).parallelism.replica_size for gpu in ("h100", "h200", "b200")]
    assert sizes == [32, 32, 16]
