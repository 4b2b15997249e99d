"""Under FSDP, a rank makes its weights without ever holding all the blocks."""

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks
from tests.training.probes import probed
from tests.training.test_layouts import FLUX, LANGUAGE, WAN, cases


def most_held_while_building(recipe):
    """The most bytes in the storages of parameters and of their shares, as one rank of eight."""
    import torch
    from megatron.core import parallel_state
    from torch.nn.modules.module import register_module_parameter_registration_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from recipes.backend.models.base import make_model
    from recipes.backend.weights.sharded_init import SHARE

    torch.distributed.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    made, held = [], []

    def measure(module, name, parameter):
        made.extend([] if parameter is None else [parameter])
        tensors = [*made, *(getattr(each, SHARE) for each in made if hasattr(each, SHARE))]
        held.append(sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors}))

    with register_module_parameter_registration_hook(measure):
        make_model(recipe).configure_model()
    measure(None, "", None)
    return max(held)


@pytest.mark.parametrize(("family", "model", "deeper"), [(*FLUX, {"single_blocks": 20}), (*WAN, {"layers": 24})])
def test_a_rank_holds_its_share_and_a_few_blocks(family, model, deeper):
    from dataclasses import replace

    recipe = recipe_of(family, model, num_gpus=8, fsdp=True)
    recipe = replace(recipe, architecture=replace(recipe.architecture, **deeper))
    blocks = [group for group in recipe.architecture.groups if group.blocks]
    in_blocks, largest = sum(group.parameters for group in blocks), max(group.each for group in blocks)
    bound = recipe.architecture.parameters - in_blocks + in_blocks / 8 + 2 * largest
    assert on_ranks(1, most_held_while_building, recipe)[0] < 4 * bound < 0.5 * 4 * recipe.architecture.parameters


def buffers_of_frozen_weights(model, trainer):
    groups = model.module.param_and_grad_buffer.parameter_groups
    found = {(each.requires_grad, bool(each.main_grad_buffer), bool(each.main_weight_buffer)) for each in groups}
    return lambda: found


@pytest.mark.parametrize(("family", "model", "options"), cases([([LANGUAGE[1]], {"finetune": "lora"})]))
def test_frozen_weights_have_no_gradient_or_master_copy_under_fsdp(family, model, options):
    recipe = recipe_of(family, model, fsdp=True, precision="bf16", max_steps=1, **options)
    assert probed(recipe, buffers_of_frozen_weights) == {(True, True, True), (False, False, False)}
