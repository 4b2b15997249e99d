"""After warm-up, the pool serves every block. torch's profiler, and not the pool, says what is allocated."""

import pytest

from tests.helpers import TWINS, recipe_of
from tests.ranks import trained
from tests.training.probes import probed
from tests.training.test_layouts import assert_same_training

POOLS = {
    "off": {"fsdp": True},
    "megatron": {"fsdp_double_buffer": True, "double_buffer_pool": "megatron"},
    "all": {"fsdp_double_buffer": True},
}


def bucket_allocations(model, trainer):
    """How often, in the last step, asking for a block's bucket of weights or gradients took new memory."""
    from lightning.pytorch.callbacks import LambdaCallback
    from torch.profiler import profile, record_function

    profiler = profile(profile_memory=True)

    def marked(fetch):
        def fetch_bucket(*args, **kwargs):
            with record_function("bucket"):
                return fetch(*args, **kwargs)

        return fetch_bucket

    for group in model.module.param_and_grad_buffer.parameter_groups:
        for buffer in (group.model_weight_buffer, group.main_grad_buffer) if group.fsdp_unit_id is not None else ():
            buffer.fetch_bucket = marked(buffer.fetch_bucket)

    def start(trainer, *args):
        if trainer.global_step == trainer.max_steps - 1:
            profiler.start()

    def finish():
        profiler.stop()
        # The profiler's own totals would count what gloo's thread allocates meanwhile.
        events = profiler.profiler.kineto_results.events()
        fetches = [event for event in events if event.name() == "bucket"]
        thread = fetches[0].start_thread_id()
        taken = [
            e.start_ns() for e in events if e.name() == "[memory]" and e.nbytes() > 0 and e.start_thread_id() == thread
        ]
        return sum(any(fetch.start_ns() <= time <= fetch.end_ns() for time in taken) for fetch in fetches)

    trainer.callbacks.append(LambdaCallback(on_train_batch_start=start))
    return finish


def allocations(family, model, pool):
    return probed(recipe_of(family, model, max_steps=3, global_batch_size=2, **POOLS[pool]), bucket_allocations)


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_no_block_bucket_is_allocated_after_warm_up(family, model):
    assert allocations(family, model, "all") == 0


def test_without_the_pool_each_block_allocates_for_forward_backward_and_gradients():
    # FLUX's twin has two joint blocks and four single ones. Megatron pools the single ones.
    assert (allocations("flux", "tiny", "off"), allocations("flux", "tiny", "megatron")) == (3 * 6, 3 * 2)


@pytest.mark.parametrize(("words", "slot"), [(1024, 1024 * 64), (2048, 49_280)])
def test_the_embeddings_join_the_pool_unless_they_are_much_larger_than_a_block(words, slot):
    shared = {"arch": {"vocabulary": words}, "max_steps": 3, "global_batch_size": 4}
    run = trained(recipe_of("llm", **shared, fsdp_double_buffer=True))
    assert run.effective["pool_bytes"] == pytest.approx(3 * 4 * slot, rel=0.01)  # three slots, in fp32
    assert_same_training(run, trained(recipe_of("llm", **shared, num_gpus=1)))
