"""What diffusers' models share."""

import gc
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from PIL.Image import Image
from torch import Tensor, nn

from recipes.backend.data.encoders import Pipeline
from recipes.backend.device import own_device
from recipes.backend.hf.base import PublishedModel, Request, is_in
from recipes.backend.hf.links import Link, Links
from recipes.backend.patches.diffusers import decode_in_fp32, decoding_in_tiles, run_on
from recipes.backend.weights.files import write_tensors
from recipes.datasets.images import cropped, open_rgb
from recipes.models.denoiser import DECODED_TILE, TEXT_ENCODER, DenoiserPlan, decodes_in_tiles
from recipes.stored.hub import Repository
from recipes.stored.published import DENOISER
from recipes.stored.weights import WeightsError


class PublishedDenoiser(PublishedModel):
    """A diffusers model. Its default links suit a model that training runs in diffusers' own class."""

    plan: DenoiserPlan
    network: ClassVar[Any]

    def pipeline(self, network: nn.Module, encoders: Any) -> DiffusionPipeline:
        """diffusers' pipeline for `network`, with the encoders that training used."""
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """The pipeline's arguments, beside the prompt and the size."""
        raise NotImplementedError

    def make(self) -> nn.Module:
        return self.network.from_config(dict(self.given_config or self.published.config))

    def links(self) -> Links:
        return (Link(name, f"denoiser.model.{name}") for name in self.shapes)

    def full_config(self) -> dict[str, Any]:
        return dict(self.skeleton.config)

    def from_single_file(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """By the function that diffusers' `from_single_file` calls, which would itself copy the whole model."""
        if tensors.keys() == self.shapes.keys():
            return tensors
        convert = SINGLE_FILE_LOADABLE_CLASSES[self.network.__name__]["checkpoint_mapping_fn"]
        named = {DENOISER + name.removeprefix(DENOISER): tensor for name, tensor in tensors.items()}
        try:
            return convert(checkpoint=named, config=self.full_config())
        except (LookupError, RuntimeError) as error:
            raise WeightsError(f"diffusers cannot read {self.plan.saving.init_from} as this model: {error!r}") from None

    def kohya_name(self, layer: str) -> str:
        """The name of a layer in the code of the model's makers."""
        raise NotImplementedError

    def kohya_layers(self, part: str) -> dict[str, list[str]]:
        layers = (
            name.removesuffix(".weight") for name in self.shapes if name.endswith(".weight") and is_in(part, name)
        )
        stacked: dict[str, list[str]] = {}
        for layer in filter(self.plan.architecture.parts_of, layers):
            stacked.setdefault(f"lora_unet_{self.kohya_name(layer).replace('.', '_')}", []).append(layer)
        return {name: sorted(each, key=_place_in_stack) for name, each in stacked.items()}

    def save_config(self, folder: Path, dtype: torch.dtype) -> list[str]:
        self.skeleton.save_config(folder)
        return []

    def save_adapters(self, folder: Path, adapters: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
        part = self.published.subfolder
        named = {key if key.startswith(TEXT_ENCODER) else f"{part}.{key}": each for key, each in adapters.items()}
        write_tensors(folder / "pytorch_lora_weights.safetensors", named)

    def scheduler(self, default: SchedulerMixin) -> SchedulerMixin:
        """The scheduler of the pipeline that the encoders come from, or `default` if that has none."""
        source = self.plan.data.encoders
        config = Repository(source).file("scheduler", default.config_name) if source else None
        return default.from_pretrained(config.parent) if config else default

    def sample(self, export: Path, request: Request) -> list[Image]:
        network = self.network.from_pretrained(export, torch_dtype=self.dtype)
        network.register_forward_pre_hook(
            lambda _, args, named: (args, {k: self._cast(k, v) for k, v in named.items()}), with_kwargs=True
        )
        embedded = self.embed(request)
        gc.collect()  # the text encoders
        if self.plan.memory.swap_blocks or self.plan.tuning.quantize:  # the GPU that trained it cannot hold it
            network.enable_group_offload(own_device(), num_blocks_per_group=1)
        else:
            network.cuda()
        return self._generate(network, request, embedded)

    def embed(self, request: Request) -> Any:
        """What the pipeline makes of a prompt, and of its negative one. With that, sampling needs no text encoder."""
        pipeline = self.pipeline(self.skeleton, Pipeline(self.plan))
        encode, calls = pipeline.encode_prompt, []

        def note(*args: Any, **kwargs: Any) -> Any:
            calls.append(encode(*args, **kwargs))
            return calls[-1]

        pipeline.encode_prompt, pipeline.prepare_latents = note, mock.Mock(side_effect=StopIteration)
        with suppress(StopIteration):
            self._run(pipeline, request)
        return calls

    def sample_live(self, model: nn.Module, request: Request, embedded: Any) -> list[Image]:
        """Sample from the model that is training. The pipeline gets a network without weights, which calls that one."""

        def forward(
            network: nn.Module, predict: Callable, *args: Any, return_dict: bool, **kwargs: Any
        ) -> tuple[Tensor]:
            _, *inputs = signature(type(network).forward).bind(None, *args, **kwargs).arguments.items()
            return (predict(**{name: self._cast(name, value) for name, value in inputs}).to(self.dtype),)

        for network, predict in self.stand_ins(model).items():
            network.forward = partial(forward, network, predict)
        return self._generate(self.skeleton.to(self.dtype), request, embedded, decodes_in_tiles(self.plan))

    def stand_ins(self, model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
        """Each network that the pipeline calls, with what predicts in its place."""
        return {self.skeleton: partial(self.predict, model)}

    def _cast(self, name: str, value: Any) -> Any:
        """The latents of an image to edit come from the VAE in fp32."""
        return value.to(self.dtype) if name == "hidden_states" else value

    def predict(self, model: nn.Module, **inputs: Any) -> Tensor:
        """What our model predicts, from the arguments that diffusers' takes."""
        return model(**inputs)

    def _generate(self, network: nn.Module, request: Request, embedded: Any, in_tiles: bool = False) -> list[Image]:
        pipeline = self.pipeline(network, Pipeline(self.plan, with_text=False))
        pipeline.encode_prompt = mock.Mock(side_effect=embedded)
        with decoding_in_tiles(pipeline.vae, DECODED_TILE) if in_tiles else nullcontext():
            return self._run(pipeline, request)

    def _run(self, pipeline: DiffusionPipeline, request: Request) -> list[Image]:
        data = self.plan.data
        run_on(pipeline, own_device())
        pipeline.set_progress_bar_config(disable=True)
        arguments = self.sampling() | ({"num_inference_steps": request.steps} if request.steps else {})
        generator = torch.Generator().manual_seed(request.seed)
        decode_in_fp32(pipeline)
        size = {"height": data.height, "width": data.width}
        if request.image:  # cropped as in training
            arguments["image"] = cropped(open_rgb(Path(request.image)), (data.height, data.width))
        ((made,),) = pipeline(
            prompt=request.prompt, **size, **arguments, generator=generator, output_type="pil", return_dict=False
        )
        return made if isinstance(made, list) else [made]


def _place_in_stack(layer: str) -> int:
    """Queries come first, then keys, values and any other layer."""
    return "qkv".index(letter[1]) if (letter := re.search(r"_([qkv])(_proj)?$", layer)) else 3
