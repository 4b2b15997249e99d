"""The work that gpu.py compares."""

from launchers.machine import detected_options
from recipes.api.factories import make_recipe
from recipes.api.recipe import Recipe
from recipes.spec.family import find_family

LORA, RECOMPUTE = {"finetune": "lora"}, {"recompute": "full"}
# The family, the preset, the samples in a step, and other options.
CASES = {
    "flux-lora": ("flux", "flux-dev", 1, LORA | RECOMPUTE | {"height": 1024, "width": 1024}),
    "llama-lora": ("llm", "llama3-8b", 1, LORA | {"seq_length": 4096}),
    "qwen-lora": ("vlm", "qwen25vl-7b", 1, LORA | RECOMPUTE | {"seq_length": 4096}),
    "flux-cut": ("flux", "flux-dev", 4, {"height": 512, "width": 512}),
    "sdxl": ("diffusion", "sdxl", 2, {"height": 1024, "width": 1024}),
    "wan": ("diffusion", "wan-1.3b", 1, RECOMPUTE | {"frames": 33}),
}
# Our side takes these in the place of a case's own. The libraries recompute whole blocks or nothing, and offload none.
MOST = {"recompute": "all-but-attention"}
OURS: dict[str, dict] = {
    "flux-lora": MOST | {"swap_blocks": 15},
    "qwen-lora": {"swap_blocks": 6},
    "flux-cut": {"recompute": "cheap"},
    "sdxl": MOST,
    "wan": MOST | {"offload_layers": 12},
}


def targets_of(case: str) -> tuple[float, float]:
    """The most that our step and our peak may be, as shares of the peer's."""
    return (0.9, 0.9) if case.endswith("lora") else (0.95, 1)


def recipe_of(case: str, twins: bool, steps: int, is_ours: bool = False) -> Recipe:
    name, model, batch, options = CASES[case]
    family, shared = find_family(name), {"num_gpus": 1, "precision": "bf16", "max_steps": steps}
    if twins:
        kept = {name: value for name, value in options.items() if not family.options[name].full_size}
        return make_recipe(family, family.preset(model).twin, kept | shared | {"gpu": "cpu", "global_batch_size": 1})
    options = options | OURS.get(case, {}) if is_ours else options
    sizes = {"micro_batch_size": batch, "global_batch_size": batch}
    cut = {"arch": {"joint_blocks": 3, "single_blocks": 6}} if case == "flux-cut" else {}
    return make_recipe(family, model, options | cut | shared | sizes | detected_options(shared))
