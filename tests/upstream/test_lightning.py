import signal
from inspect import signature
from unittest import mock

from tests.helpers import recipe_of
from tests.upstream.helpers import in_ranks


@in_ranks()
def test_keep_signal_handlers():
    from lightning.pytorch.callbacks import LambdaCallback

    model, data, trainer, _ = recipe_of("llm", num_gpus=1, max_steps=1).build()
    before, during = signal.getsignal(signal.SIGTERM), []
    trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: during.append(signal.getsignal(signal.SIGTERM))))
    trainer.fit(model, data)
    assert during != [before]


@in_ranks()
def test_continue_after():
    from lightning.pytorch import Trainer

    assert Trainer.global_step.fset is None
    assert not [name for name in signature(Trainer.fit).parameters if "step" in name]


@in_ranks()
def test_log_into():
    from lightning.pytorch.trainer.connectors.logger_connector import result

    model, data, trainer, _ = recipe_of("llm", num_gpus=1, max_steps=1).build()
    with mock.patch.object(result, "convert_tensors_to_scalars") as read:
        read.return_value = 0.0
        trainer.fit(model, data)
    assert read.called and not trainer.progress_bar_callback
