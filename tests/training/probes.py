"""Functions that run on a rank, to look inside a training run."""

from tests.ranks import on_ranks


def fit_with(recipe, probe):
    from lightning.pytorch.callbacks import LambdaCallback

    model, data, trainer, _ = recipe.build()
    found = {}
    trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: found.update(finish=probe(model, trainer))))
    trainer.fit(model, data)
    return found["finish"]()


def probed(recipe, probe):
    """Train, calling `probe(model, trainer)` first. It returns a function, whose result after training is returned."""
    return on_ranks(recipe.hardware.num_gpus, fit_with, recipe, probe)[0]


def record_calls(model, name):
    """A list that gets the arguments and the result of each call of one of the model's methods."""
    calls, method = [], getattr(model, name)

    def recorded(*args, **kwargs):
        calls.append((args, kwargs, method(*args, **kwargs)))
        return calls[-1][-1]

    setattr(model, name, recorded)
    return calls
