"""Compiled blocks train as eager ones do, from one graph for each kind of block.

Most cases stop short of generating C++, which takes a minute for each twin. They trace, differentiate and partition the
same graphs.
"""

import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from recipes.stored.checkpoints import last_checkpoint
from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, WAN, assert_same_training, cases

WITHOUT_CODE = "aot_eager_decomp_partition"


def compiled_run(recipe, backend, folder=Path(), cache=None):
    """The run, the count of its blocks' graphs after each step, and what the cache of kernels saw."""
    import torch
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo.utils import counters

    from recipes.backend.callbacks.steps import StepRecorder
    from recipes.backend.kernels import gradients
    from recipes.backend.transforms.compiling import _traced
    from tests.ranks import train_in

    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        torch._inductor.config.cpp.vec_isa_ok = True  # or each new cache compiles a trial of every instruction set
    graphs, start = [], StepRecorder.on_train_batch_end

    def counting(*args):
        graphs.append(len(_debug_get_cache_entry_list(_traced.__code__)))
        start(*args)

    with (
        mock.patch("torch.compile", partial(torch.compile, backend=backend)),
        mock.patch.object(StepRecorder, "on_train_batch_end", counting),
        mock.patch.object(gradients, "claim_main_gradient", side_effect=gradients.claim_main_gradient) as claim,
    ):
        run = train_in(folder, recipe)
    assert not counters["graph_break"] and claim.called == (recipe.tuning.finetune != "lora")
    return run, graphs, {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss")}


POOLED = {"fsdp_double_buffer": True}
# By hand: a vision tower's blocks are a kind of their own, and so are the last of Llama 4's, which have no rotary
# embedding. Qwen's see windows, or one whole image.
TIED = ("llm", "tiny-tied")
# Under EP, a block of Qwen3's is compiled in parts: its attention, its experts, and its two norms, which are alike.
MIXTURE = ("llm", "tiny-qwen3-moe")
KINDS = {MIXTURE: 3, TIED: 1, FLUX: 2, WAN: 1, DIT: 1, LANGUAGE[0]: 1, LANGUAGE[1]: 2, LANGUAGE[2]: 4, LANGUAGE[3]: 3}
LAYOUTS = [
    ([DIT, LANGUAGE[3]], POOLED),
    ([LANGUAGE[2]], POOLED | {"precision": "bf16"}),
    ([FLUX], POOLED | {"finetune": "lora", "recompute": "full"}),
    ([LANGUAGE[1]], {"overlap_param_gather": True, "recompute": "selective"}),
    ([TIED], {"fsdp": True, "cp": 2, "offload_layers": 2}),
    ([WAN], {"cp": 2, "finetune": "lora", "recompute": "full"}),
    ([LANGUAGE[0]], {"pp": 2}),
    ([WAN], POOLED | {"cp": 2, "recompute": "all-but-attention"}),
    ([FLUX], POOLED | {"finetune": "lora", "recompute": "cheap"}),
    ([TIED], {"tp": 2, "recompute": "all-but-attention"}),
    ([LANGUAGE[0]], {"pp": 2, "finetune": "lora", "lora_separate": True}),
    ([LANGUAGE[0], DIT], {"tp": 2}),
    ([TIED], {"tp": 2, "finetune": "lora"}),
    ([MIXTURE], {"ep": 2, "precision": "bf16"}),
]


@pytest.mark.parametrize(("family", "model", "options"), cases(LAYOUTS))
def test_compiled_blocks_train_as_eager_ones(family, model, options):
    numerics = {name: options[name] for name in options.keys() & {"finetune", "lora_separate", "precision"}}
    shared = {"max_steps": 3, "global_batch_size": 2}
    recipe = recipe_of(family, model, **shared, **options, compile=True)
    recipe.check()
    run, graphs, _ = on_ranks(recipe.hardware.num_gpus, compiled_run, recipe, WITHOUT_CODE)[0]
    eager = trained(recipe_of(family, model, **shared, **numerics, num_gpus=1))
    assert_same_training(run, eager, rel=1e-2 if "precision" in options else 2e-4)
    assert eager.effective["compiled_fraction"] == 0
    assert run.effective["compiled_fraction"] == (pytest.approx(0.99, abs=0.009) if "ep" in options else 1)  # routers
    assert graphs == [KINDS[family, model]] * 3


def products_and_attention(recipe):
    """How often a compiled step runs a matrix product, and attention's forward kernel."""
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    profile = torch.profiler.profile()
    model, data, trainer, _ = recipe.build()
    start = LambdaCallback(on_train_batch_start=lambda *_: trainer.global_step and profile.start())
    trainer.callbacks.append(start)
    with mock.patch("torch.compile", partial(torch.compile, backend=WITHOUT_CODE)):
        trainer.fit(model, data)
    profile.stop()
    counts = {each.key.removeprefix("aten::"): each.count for each in profile.key_averages()}
    return counts["mm"] + counts["addmm"], counts["_scaled_dot_product_flash_attention_for_cpu"]


def test_partial_recompute_repeats_no_attention_and_cheap_recompute_no_product():
    def counted(kind):
        recipe = recipe_of(*DIT, num_gpus=1, global_batch_size=1, max_steps=2, compile=True, recompute=kind)
        return on_ranks(1, products_and_attention, recipe)[0]

    none, cheap, most, full = map(counted, ("none", "cheap", "all-but-attention", "full"))
    assert cheap == none and most == (full[0], none[1]) and full[0] > none[0] and full[1] == 2 * none[1]


def test_images_of_other_sizes_take_no_new_graph(conversations):
    """Four sizes and a blank image, one to a step. The largest has several windows, and the others have one."""
    recipe = recipe_of("vlm", data=conversations, num_gpus=1, global_batch_size=1, max_steps=6, compile=True)
    ((_, graphs, _),) = on_ranks(1, compiled_run, recipe, "eager")
    assert graphs[-1] == KINDS["vlm", "tiny"] + 1  # the decoder's lengths vary too, so its first block has its own


def test_generated_kernels_train_as_eager_ones_and_a_requeued_job_finds_them(tmp_path):
    """With more blocks than slots, and an even number, so that backward finds each block in the other slot."""
    shared = {"max_steps": 4, "global_batch_size": 2, "lr": 0.01}
    recipe = recipe_of("llm", **shared, **POOLED, compile=True, save_every=2)
    first, graphs, cold = on_ranks(2, compiled_run, recipe, "inductor", tmp_path, tmp_path / "one")[0]
    assert_same_training(first, trained(recipe_of("llm", **shared, num_gpus=1)))
    last_checkpoint(tmp_path).remove()
    second, _, warm = on_ranks(2, compiled_run, recipe, "inductor", tmp_path, tmp_path / "another")[0]
    assert second.losses == first.losses[2:]
    assert graphs == [1] * 4 and second.effective["compiled_fraction"] == 1
    assert warm == {"hit": cold["hit"] + cold["miss"], "miss": 0} and warm["hit"] >= 2


def kernels_loaded(folder):
    """What is loaded from a run's folder under each mode of its files; and where torch's own cache then is."""
    from recipes.backend.transforms import compiling

    file, loaded = folder / "compiled" / "stage-0.bin", {}
    file.parent.mkdir()
    file.write_bytes(b"code")
    for modes in [(0o700, 0o600), (0o700, 0o660), (0o777, 0o600)]:
        file.parent.chmod(modes[0])
        file.chmod(modes[1])
        for name, own in {"own": folder, "resumed": folder / "new"}.items():
            recipe = recipe_of("llm", resume=folder)
            with (
                mock.patch("torch.compiler.load_cache_artifacts") as load,
                mock.patch.object(compiling.parallel_state, "get_pipeline_model_parallel_rank", lambda: 0),
            ):
                compiling.CompileCache(recipe, own).on_train_start()
            loaded[name, modes] = load.called
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    (taken := folder / "cache-private").mkdir()
    taken.chmod(0o777)
    with mock.patch.object(compiling, "default_cache_dir", lambda: str(folder / "cache")):
        compiling.use_a_private_cache()
    return [key for key, was in loaded.items() if was], Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])


def test_kernels_that_someone_else_could_have_written_are_not_loaded(tmp_path):
    ((loaded, cache),) = on_ranks(1, kernels_loaded, tmp_path)
    assert loaded == [("own", (0o700, 0o600))]
    assert cache.parent != tmp_path and cache.stat().st_mode & 0o077 == 0
    cache.rmdir()


def with_the_compiler_off(recipe):
    import torch

    from tests.ranks import train_in

    with torch.compiler.set_stance("force_eager"):
        return train_in(Path(), recipe).effective["compiled_fraction"]


def test_a_run_that_did_not_compile_says_so():
    assert on_ranks(1, with_the_compiler_off, recipe_of("llm", num_gpus=1, max_steps=1, compile=True)) == [0]
