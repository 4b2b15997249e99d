"""The flags that only a GPU can carry out, and the layouts that compile. Emulated, these runs have no true values."""

import pickle

import pytest

from tests.gpu.combinations import combination
from tests.gpu.runs import CARDS
from tests.gpu.test_losses import BF16, CHATS, EAGER, PAIR, assert_same_training, case_name
from tests.helpers import PIPELINES, TWINS
from tests.inputs import STALL, write_pair
from tests.ranks import on_ranks
from tests.training.test_chat_marks import save_base

FP8 = {"precision": "fp8"}
OTHER_SHAPES = {"data": CHATS, "val_fraction": 0.2, "sample_prompt": "Hello", "sample_steps": 2, "seq_length": 256}
OTHER_SHAPES |= {"micro_batch_size": 2, "val_every": 2}
TRANSFORMER_ENGINE = [
    *((family, FP8) for family in ("flux", "llm", "neva", "llama4", "vlm")),
    ("diffusion", FP8 | {"model": "tiny-dit"}),
    ("llm", FP8 | {"fp8_recipe": "cs"}),
    ("llm", FP8 | {"fp8_recipe": "ss"}),
    ("llm", FP8 | PAIR | {"fsdp_double_buffer": True, "keep_fp8_transpose_cache": True}),
    ("llm", FP8 | {"data": CHATS}),
    ("llm", {"kernels": "te"} | PAIR | {"cp": 2}),
    ("llm", {"te_activation": True}),
    ("llm", {"te_op_fuser": True}),
    ("llm", {"fp8_activation_input": True}),
    ("llm", {"cuda_graphs": True} | OTHER_SHAPES),
    ("llm", {"cuda_graphs": True, "finetune": "lora"}),
    ("neva", {"cuda_graphs": True}),
    ("llm", {"tp_comm_overlap": True, "tp": 2} | PAIR | OTHER_SHAPES),
    *([] if CARDS else [("llm", FP8 | {"fp8_recipe": "mxfp8", "gpu": "b200"})]),
]


@pytest.mark.parametrize(("family", "options"), TRANSFORMER_ENGINE, ids=case_name)
def test_a_flag_of_transformer_engines_takes_effect(runs, family, options):
    run = runs.train(family, **BF16 | options)
    live = run.effective
    assert (live["transformer_engine"], live["precision"]) == (True, options.get("precision", "bf16"))
    assert live["cuda_graphs"] == ("cuda_graphs" in options)
    assert [each["step"] for each in run.validation] == ([0, 2, 4] if "val_fraction" in options else [])
    run.assert_steady(may_wait=family == "llama4")  # Transformer Engine's experts read their counts of tokens


SMALL = {"finetune": "lora", "swap_blocks": 3, "offload_layers": 3, "offload_optimizer": True}
COMPILED = [
    ("llm", PAIR | {"cp": 2, "data": CHATS, "pack": True, "finetune": "lora", "recompute": "all-but-attention"}),
    ("flux", PAIR | {"model": "tiny-flux2-klein", "cp": 2, "references": 1, "recompute": "full"}),
    ("diffusion", {"model": "tiny-dit", "micro_batch_size": 2, "offload_layers": 2, "recompute": "cheap"}),
    ("llm", SMALL | {"model": "tiny-qwen3-moe", "quantize": "nf4", "optimizer": "adamw8bit", "recompute": "full"}),
    ("llm", SMALL | PAIR | {"quantize": "fp8", "fsdp_double_buffer": True}),
    ("llm", PAIR | {"tp": 2, "finetune": "lora"}),
    ("llm", FP8 | {"kernels": "torch", "data": CHATS, "optimizer": "muon"}),
]
# Only a real card shows what each model's compiled kernels compute.
COMPILED += [("diffusion", FP8 | {"model": "tiny-wan", "finetune": "lora", "recompute": "cheap"})] if CARDS else []
COMPILED += [
    (family, {"model": model} | tuning)
    for family, model in (TWINS + PIPELINES if CARDS else [])
    for tuning in ({}, {"finetune": "lora"}, {"recompute": "cheap"}, {"recompute": "all-but-attention"})
]


@pytest.mark.parametrize(("family", "options"), COMPILED, ids=case_name)
def test_a_layout_compiles(runs, family, options):
    run = runs.train(family, **BF16 | options)
    assert run.effective["compiled_fraction"] == 1
    run.assert_steady(may_wait=options.get("model") == "tiny-z-image")
    if CARDS:
        eager = runs.train(family, **BF16 | options | EAGER | {"recompute": "none"})
        assert_same_training(run, eager.losses, eager.grad_norms, rel=0.004)


def test_chats_of_ever_new_lengths_make_no_new_plan(runs, tmp_path):
    lines = (f'{{"prompt": "Count.", "completion": "{"x" * 16 * number}"}}\n' for number in range(1, 13))
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    for more in ({}, {"pack": True}, {"kernels": "te"}):
        options = {"data": tmp_path / "chats.jsonl", "seq_length": 256, "compile": False} | more
        runs.train("llm", **BF16, **options).assert_steady()


def test_a_step_leaves_no_garbage_on_the_device(runs):
    (steps,) = runs.train("flux", compile=False, max_steps=6, global_batch_size=8).ranks
    one_batch = 4 * (2 * 16 * 8 * 8 + 32 * 64 + 32)  # latents, noise and embeddings, in fp32
    assert steps[-1]["bytes"] - steps[2]["bytes"] < 8 * one_batch  # the loader may be a few batches further on


def test_the_peak_leaves_out_other_programs_on_the_card(runs, after):
    """The driver lists 1,000 MiB for this process, in torch's words."""
    listing = """
import torch
lines = (f"process {pid:>10d} uses {mib:>12.3f} MB GPU memory" for pid, mib in ((1, 30000), (os.getpid(), 1000)))
torch.cuda.list_gpu_processes = lambda text="\\n".join(lines): text"""
    run = runs.train("llm", compile=False, max_steps=1, customize=after(listing))
    assert 1000 <= run.effective["peak_bytes"] / 2**20 < 1100


def test_user_buffers_need_no_multicast_and_no_header(runs):
    run = runs.train("llm", **BF16, **PAIR, gpu="a100", compile=False, fsdp=True, nccl_ub=True)
    assert run.effective["nccl_ub"] and run.effective["fsdp_double_buffer"]


def test_a_memory_snapshot_has_the_allocations_of_the_run(runs):
    run = runs.train("llm", compile=False, memory_profile=True)
    snapshot = pickle.loads((run.folder.path / "profiles" / "rank-0.memory.pickle").read_bytes())
    assert any(event["action"] == "alloc" for event in snapshot["device_traces"][0])


def test_sharp_and_a_communicator_file_reach_nccl(runs, tmp_path):
    (tmp_path / "groups.yaml").write_text("dp_cp: {max_ctas: 8}")
    options = {"gpus_per_node": 1, "sharp": True, "nccl_communicator_config": tmp_path / "groups.yaml"}
    assert runs.train("llm", **PAIR, compile=False, **options).effective["backend"] == "nccl"


@pytest.mark.parametrize("seed", range(8))
def test_an_accepted_combination_runs(runs, real_data, seed):
    """benchmarks/accepted.py tries many more."""
    family, model, options = combination(seed, real_data)
    assert len(runs.train(family, model, **options).losses) == options["max_steps"]


def test_masks_and_encoding_once(runs, tmp_path):
    write_pair(tmp_path / "a.png")
    write_pair(tmp_path / "a-masklabel.png", None)
    write_pair(tmp_path / "b.png")
    runs.train("flux", **BF16, compile=False, data=tmp_path, encode_once=True, caption_dropout=0.5).assert_steady()


def test_chat_marks_are_trained_under_lora(runs, tmp_path):
    on_ranks(1, save_base, tmp_path, False)
    options = {"init_from": tmp_path, "finetune": "lora", "data": CHATS, "pack": True, "fsdp_double_buffer": True}
    run = runs.train("llm", **BF16, **PAIR, **options, compile=False)
    assert run.folder.recipe().tuning.token_ids == [259, 260, 261]
    run.assert_steady()


def test_a_stage_that_stops_is_named_from_nccls_flight_recorder(runs, after):
    cause = r"rank 1 on \S+ joined no collective; rank 0 on \S+ waited in nccl:"
    with pytest.raises(AssertionError, match=f"the job hung for 0.15 minutes: {cause}"):
        runs.train("llm", **PAIR, pp=2, compile=False, hang_minutes=0.15, customize=after(f"{STALL}customize(build)"))
