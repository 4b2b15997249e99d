import sys
from inspect import signature
from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.upstream.helpers import built, in_ranks, train


@in_ranks()
def test_wrapping_in():
    """Megatron's own class is told of no blocks, so it takes those of a language model."""
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.transformer.transformer_layer import TransformerLayer

    from recipes.backend.patches.nemo import wrapping_in

    model, data, trainer, _ = recipe_of("diffusion", num_gpus=1, fsdp=True).build()
    with (
        wrapping_in(FullyShardedDataParallel),
        mock.patch(
            "megatron.core.distributed.fsdp.mcore_fsdp_adapter.MegatronFSDP", side_effect=InterruptedError
        ) as inner,
        pytest.raises(InterruptedError),
    ):
        trainer.fit(model, data)
    assert inner.call_args.kwargs["fsdp_unit_modules"] == [TransformerLayer]


@in_ranks()
def test_enable_nvtx_ranges():
    from nemo.utils.app_state import AppState

    assert [name for name in dir(AppState()) if "nvtx" in name] == ["_nvtx_ranges"]


@in_ranks()
def test_tensor_parallel_buffers():
    from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

    model, _, trainer, _ = recipe_of("llm", overlap_param_gather=False).build()
    trainer.strategy.connect(model)
    del model.__io__  # NeMo's record of its arguments, which has no config
    no_device = mock.patch.object(MegatronCommOverlapCallback, "_check_num_cuda_device_max_connections")
    with no_device, mock.patch("nemo.utils.AppState") as state:
        state().data_parallel_size = 2
        MegatronCommOverlapCallback(tp_comm_overlap=False).setup(trainer, model, "fit")
    assert trainer.strategy.ddp_config.overlap_param_gather


@in_ranks()
def test_steps_without_modelopt():
    from nemo.lightning.megatron_parallel import MegatronStep

    from recipes.backend.patches.nemo import steps_without_modelopt

    train("llm")
    assert "modelopt.torch.quantization" not in sys.modules
    steps_without_modelopt.undo()
    assert MegatronStep.adjust_tensor_shapes_fn.fget(mock.Mock()) is None
    assert "modelopt.torch.quantization" in sys.modules


@in_ranks()
def test_finish_vision_config():
    from nemo.collections.vlm.vision.clip_vit import CLIPViTL_14_336_Config

    assert CLIPViTL_14_336_Config().init_method is None


@in_ranks()
def test_use_megatrons_fp8_context():
    from nemo.collections.diffusion.models.flux.model import Flux

    names = [f"transformer_engine{each}" for each in ("", ".common", ".common.recipe", ".pytorch")]
    flux = mock.Mock(config=mock.Mock(fp8="hybrid", fp8_recipe="tensorwise"))
    with mock.patch.dict(sys.modules, dict.fromkeys(names, mock.Mock())), pytest.raises(ValueError, match="tensorwise"):
        Flux.get_fp8_context(flux)
    assert list(signature(Flux.get_fp8_context).parameters) == ["self"]


@in_ranks()
def test_scale_rotary_embedding():
    import torch

    with mock.patch("recipes.models.llama4.network.scale_rotary_embedding"):
        model = built("llama4", text_only=True)
    unscaled = model.config.rotary_base ** -(torch.arange(0, 16, 2) / 16)
    assert model.config.rope_scaling and torch.allclose(model.module.rotary_pos_emb.inv_freq, unscaled)


@in_ranks()
def test_wait_around_wrapping():
    from nemo.lightning.megatron_parallel import MegatronParallel

    from recipes.backend.patches.nemo import wait_around_wrapping

    wait_around_wrapping.undo()
    cuda, usual = mock.MagicMock(), MegatronParallel.init_model_parallel

    def watched(self):
        names = "Stream", "stream", "current_stream", "synchronize"
        with mock.patch.multiple("torch.cuda", **{name: getattr(cuda, name) for name in names}):
            usual(self)

    with mock.patch.object(MegatronParallel, "init_model_parallel", watched):
        train("llm", max_steps=1)
    assert [name for name, *_ in cuda.mock_calls] == ["Stream", "stream", "stream().__enter__", "stream().__exit__"]


@in_ranks()
def test_mean_over_tokens():
    import gc
    import weakref

    import torch
    from nemo.lightning.megatron_parallel import MaskedTokenLossReduction

    from recipes.backend.patches.nemo import MeanOverTokens

    with pytest.raises(RuntimeError, match="cannot be called on meta"):
        MaskedTokenLossReduction().reduce([{"loss_sum_and_ub_size": torch.ones(2, device="meta")}])
    gc.disable()
    assert weakref.ref(MaskedTokenLossReduction())() is not None and weakref.ref(MeanOverTokens())() is None
