"""Products that write their weight's gradient into Megatron's buffer, against autograd's own gradients.

The compiler is off here, so they run as they are. test_compiled.py has them in graphs.
"""

from pathlib import Path
from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, train_in
from tests.training.test_layouts import assert_same_training


def used_twice(layer):
    layer.register_forward_hook(lambda layer, inputs, output: (output[0] * (1 + layer.weight.sum()), output[1]))


def called_twice(layer):
    layer.forward = lambda x, usual=layer.forward: (usual(x)[0] + usual(x.square())[0], None)


def hooked(layer):
    called_twice(layer)
    layer.weight.register_hook(lambda gradient: 30 * gradient)


def hooked_afterwards(layer):
    def scale(weight):
        weight.grad *= 30

    layer.weight.register_post_accumulate_grad_hook(scale)


CHANGES = used_twice, called_twice, hooked, hooked_afterwards


def changed_run(recipe):
    """Each block has one change. Returns the run, and how many weights' gradients were written into the buffer."""
    import torch

    from recipes.backend.kernels import gradients
    from recipes.backend.models.base import RecipeModel

    def transform(model, tower, *rest, usual=RecipeModel._transform):
        usual(model, tower, *rest)
        for change, block in zip(CHANGES, tower.blocks, strict=True):
            change(block.mlp.linear_fc2)

    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(RecipeModel, "_transform", transform),
        mock.patch.object(gradients, "claim_main_gradient", side_effect=gradients.claim_main_gradient) as claim,
    ):
        return train_in(Path(), recipe), len({call.args[0] for call in claim.call_args_list})


@pytest.mark.parametrize(
    "layout",
    [{}, {"fsdp": True, "num_gpus": 1}, {"fsdp_double_buffer": True}, {"fsdp_shard_size": 2, "num_gpus": 4}],
    ids=str,
)
def test_a_weights_other_uses_and_hooks_keep_their_effect(layout):
    shared = {"max_steps": 3, "global_batch_size": 8, "micro_batch_size": 1}
    ((usual, none),) = on_ranks(1, changed_run, recipe_of("llm", **shared, num_gpus=1))
    recipe = recipe_of("llm", **shared, **layout, compile=True)
    run, fused = on_ranks(recipe.hardware.num_gpus, changed_run, recipe)[0]
    assert_same_training(run, usual)
    assert (none, fused) == (0, 4 * 4 - 2)  # four blocks of four layers, of which two have a hook
