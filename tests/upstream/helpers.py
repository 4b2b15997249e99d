"""Ways to run upstream's code without a workaround."""

from functools import wraps
from inspect import signature

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, train_in


def in_ranks(count=1):
    """Run the test's body on forked ranks, where the stack is loaded and undoing a patch harms no other test."""

    def decorate(test):
        @wraps(test)
        def run(**fixtures):
            on_ranks(count, _call, test.__module__, test.__name__, fixtures)

        run.__signature__ = signature(test)
        return run

    return decorate


def _call(module, name, fixtures):
    from importlib import import_module

    try:
        getattr(import_module(module), name).__wrapped__(**fixtures)
    except pytest.fail.Exception as failure:
        raise AssertionError(failure.msg) from None


def train(family, model="tiny", **options):
    """Two steps on the ranks at hand."""
    import os
    from pathlib import Path

    return train_in(
        Path(), recipe_of(family, model, **{"num_gpus": int(os.environ["WORLD_SIZE"]), "max_steps": 2} | options)
    )


def built(family, model="tiny", **options):
    """A model with its network, on one rank."""
    import torch
    from megatron.core import parallel_state

    from recipes.backend.models.base import make_model

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    model = make_model(recipe_of(family, model, num_gpus=1, **options))
    model.configure_model()
    return model
