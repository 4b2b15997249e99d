"""An export of one of transformers' image-text models has the processor that training used."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from recipes.backend.data.module import collate
from recipes.models.hf_text.weights import PublishedHuggingFace
from recipes.models.hf_vision.chats import Processor


class PublishedHuggingFaceVision(PublishedHuggingFace):
    @cached_property
    def _processor(self) -> Processor:
        return Processor(self.plan, self.vocabulary)

    def image_mark(self) -> str:
        return self._processor.mark

    def processor(self, folder: Path, tokenizer: Any) -> Any:
        return self._processor.library

    def image_inputs(self, fields: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
        return self._processor.arguments(tokens, collate([fields]), self.dtype)
