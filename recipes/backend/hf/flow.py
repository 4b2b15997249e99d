"""What is particular to one of diffusers' image transformers: how its pipeline encodes, and how it predicts."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from recipes.backend.hf.denoiser import PublishedDenoiser
from recipes.backend.patches.diffusers import context_parallel_plan


class FlowAdapter(PublishedDenoiser):
    """A subclass also gives `network` and `pipeline`."""

    plan: Any
    block_types: ClassVar[tuple[type, ...]]

    def encode_text(self, pipeline: Any, caption: str, references: Sequence[Tensor]) -> Tensor:
        """The [token, channel] embeddings of a caption. `references` are the 8-bit pixels of the images to edit."""
        raise NotImplementedError

    def encode_image(self, pipeline: Any, pixels: Tensor) -> Tensor:
        """The latents of a batch of images, whose values are from -1 to 1."""
        raise NotImplementedError

    def velocity(self, network: Callable[..., Tensor], noised: Tensor, sigma: Tensor, batch: dict[str, Any]) -> Tensor:
        """Call the transformer. Returns its estimate of the noise minus the latents, in their shape."""
        raise NotImplementedError

    def prepare(self, model: nn.Module) -> None:
        """Change the transformer for training."""

    def splitting(self, model: nn.Module) -> tuple[dict[str, Any], list[nn.Module]]:
        """Where context parallelism splits the sequence, by diffusers' plan; and the layers that attend across it."""
        attentions = [each for each in model.modules() if isinstance(each, Attention | AttentionModuleMixin)]
        return context_parallel_plan(model), attentions

    def kohya_name(self, layer: str) -> str:
        return layer

    def sampling(self) -> dict[str, Any]:
        return {"max_sequence_length": self.plan.data.text_length}
