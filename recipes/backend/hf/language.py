"""What transformers' language and vision-language models share."""

import copy
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from recipes.backend.data.prompts import prompted, trains_on_chats
from recipes.backend.data.tokenizers import LoadedVocabulary
from recipes.backend.hf.base import PublishedModel, Request
from recipes.backend.hf.links import Links, attention, gated_mlp, layers, norms
from recipes.backend.weights.files import write_tensors
from recipes.datasets.images import open_rgb
from recipes.datasets.text.template import taking_parts
from recipes.files.atomic import write_json
from recipes.files.text import DataError
from recipes.models.transformer import LanguagePlan
from recipes.spec.data import FIXED_LENGTH
from recipes.spec.features.recording import REPLY_TOKENS
from recipes.stored.adapters import TOKENS
from recipes.stored.configs import TIED, in_known_form
from recipes.stored.hub import COMPANIONS, NotCachedError, Repository
from recipes.stored.weights import WeightsError


class PublishedLanguage(PublishedModel):
    plan: LanguagePlan
    network: ClassVar[Any]
    companions: ClassVar[tuple[str, ...]] = COMPANIONS

    def positions(self) -> dict[str, Any]:
        """The decoder's rotary settings, where the run did not start from published weights."""
        raise NotImplementedError

    def image_tokens(self) -> dict[str, int]:
        """The config's ids of the tokens that stand for an image, or frame it."""
        return {}

    def image_inputs(self, fields: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
        """The model's arguments, from the fields that an image adds to one of our samples."""
        return {"pixel_values": torch.cat(fields["images"]).to(self.dtype)}

    def network_class(self) -> Any:
        return self.network

    def make(self) -> nn.Module:
        config = copy.deepcopy(dict(self.given_config or self.published.config))
        if not self.given_config:
            config.get("text_config", config).update(self.positions())
        config.pop("model_type", None)
        config[TIED] = self.plan.architecture.tied
        return self.network_class()(self.network_class().config_class.from_dict(config))

    def full_config(self) -> dict[str, Any]:
        return in_known_form(self.skeleton.config.to_dict())

    def decoder(self, theirs: str, head: str) -> Links:
        yield from layers(
            "", "language.", {f"{theirs}.embed_tokens": "embedding.word_embeddings", head: "output_layer"}
        )
        yield from layers(theirs, "language.decoder", {".norm": ".final_layernorm"})
        for index in range(self.plan.architecture.text.layers):
            names = f"{theirs}.layers.{index}", f"language.decoder.layers.{index}"
            yield from attention(*names, self.plan.architecture.text)
            yield from self.rest_of_block(*names, index)

    def rest_of_block(self, theirs: str, ours: str, index: int) -> Links:
        yield from norms(theirs, ours)
        yield from gated_mlp(f"{theirs}.mlp", f"{ours}.mlp", self.plan.architecture.text.ffn)

    def adopt(self, network: nn.Module, spare: Mapping[str, Tensor]) -> None:
        """Set the rotary frequencies from the config. They differ between Llama 3.1 and Llama 3, and between Scouts."""
        config = self.skeleton.config.get_text_config()
        rotary = next(each for each in self.skeleton.get_decoder().modules() if hasattr(each, "inv_freq"))
        frequencies = type(rotary)(config).inv_freq.clone()
        network.rotary_pos_emb.inv_freq = frequencies.to(network.rotary_pos_emb.inv_freq.device)

    @cached_property
    def vocabulary(self) -> LoadedVocabulary:
        return LoadedVocabulary(self.plan)

    @property
    def is_chat(self) -> bool:
        data = self.plan.data
        is_padded = any(map(self.plan.settings.get, FIXED_LENGTH)) and trains_on_chats(self.plan)
        return bool(data.pack is not None or is_padded or self.plan.architecture.vision)

    def image_mark(self) -> str | None:
        """The text that the model's processor takes for an image. None if the tokenizer has none."""
        return None

    def templates(self) -> dict[str, str]:
        template, mark = self.vocabulary.template, self.image_mark()
        needs_parts = mark and not template.takes_parts()
        return {name: taking_parts(each, str(mark)) if needs_parts else each for name, each in template.sources}

    def processor(self, folder: Path, tokenizer: Any) -> Any:
        """The library's processor, with the settings that training made its pixels with. None for text alone."""

    def save_config(self, folder: Path, dtype: torch.dtype) -> list[str]:
        config, left_out = self.skeleton.config, []
        try:
            tokenizer = self.vocabulary.tokenizer
            if self.is_chat or self.vocabulary.has_template:
                templates = self.templates()  # those that its chats were written in
                tokenizer.chat_template = templates if len(templates) > 1 else templates["default"]
            tokenizer.save_pretrained(folder)
        except DataError as error:
            if self.plan.data.path:  # without its tokenizer, a trained model is of no use
                raise WeightsError(str(error)) from None
            left_out.append(f"the tokenizer: {error}")
        has_tokenizer = not left_out
        if self.plan.saving.init_vision:
            config.update(self.image_tokens())
        elif has_tokenizer and not self.given_config:
            config.update(self.image_tokens())
            config.get_text_config().update(
                {"bos_token_id": None, "eos_token_id": self.vocabulary.tokenizer.eos_token_id}
            )
        config.update({"architectures": [type(self.skeleton).__name__], "dtype": dtype})
        config.save_pretrained(folder)
        left_out += self._copy_companions(folder)
        if has_tokenizer:
            if processor := self.processor(folder, tokenizer):
                processor.chat_template = tokenizer.chat_template
                processor.save_pretrained(folder)
                processor.image_processor.save_pretrained(folder)  # in a file of its own too, as servers expect
            self._save_generation_config(folder)
        return left_out

    def _copy_companions(self, folder: Path) -> list[str]:
        """The files of the published model that training does not change. A whole checkpoint may outlive that model."""
        if not (name := self.plan.saving.init_from):
            return []
        try:
            repository = Repository(name)
            for file in filter(None, (repository.file("", each) for each in self.companions)):
                shutil.copyfile(file, folder / file.name)
            if (folder / COMPANIONS[0]).exists() or not isinstance(
                error := repository.lacks(COMPANIONS[0]), NotCachedError
            ):
                return []
        except WeightsError as found:
            error = found
        return [f"the published model's own settings for generation: {error}"]

    def _save_generation_config(self, folder: Path) -> None:
        """Generation also stops at the token that ends the answers that were trained on."""
        has_own = (folder / COMPANIONS[0]).exists()
        config = (
            GenerationConfig.from_pretrained(folder)
            if has_own
            else GenerationConfig.from_model_config(self.skeleton.config)
        )
        own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        ends = [*own, *self.vocabulary.end, *(self.vocabulary.end_of_answer if self.is_chat else ())]
        config.eos_token_id = [end for end in dict.fromkeys(ends) if end is not None]
        write_json(folder / COMPANIONS[0], config.to_diff_dict() | {"_from_model_config": False})

    def save_adapters(self, folder: Path, adapters: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
        """Write the adapters in PEFT's layout."""
        rank = next(len(tensor) for name, tensor in adapters.items() if ".lora_A." in name)
        with_tokens = [name.removesuffix(f".{TOKENS}") for name in trained if name.endswith(TOKENS)]
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "base_model_name_or_path": self.plan.saving.init_from,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": sorted({name.rsplit(".", 2)[0] for name in adapters}),
            "modules_to_save": sorted({name.rpartition(".")[0] for name in trained if not name.endswith(TOKENS)})
            or None,
        }
        config["auto_mapping"] = {"base_model_class": type(self.skeleton).__name__, "parent_library": "transformers"}
        if with_tokens:
            config["trainable_token_indices"] = dict.fromkeys(with_tokens, self.plan.tuning.token_ids)
        if self.plan.data.added_tokens:  # peft's AutoPeftModel grows the embeddings for it
            self.vocabulary.tokenizer.save_pretrained(folder)
        write_json(folder / "adapter_config.json", config)
        tensors = {f"base_model.model.{name}": tensor for name, tensor in (adapters | trained).items()}
        write_tensors(folder / "adapter_model.safetensors", tensors)

    def sample(self, export: Path, request: Request) -> str:
        """The likeliest answer, or continuation, to the prompt as training would have marked it up."""
        network = self.network_class().from_pretrained(export, dtype=self.dtype).cuda()
        words, image = self.vocabulary, []
        if request.image:
            from recipes.backend.models.base import make_model  # it imports NeMo, which an export does not need

            picture = make_model(self.plan).picture(open_rgb(Path(request.image)))
            image = picture.tokens
        tokens, ends = prompted(self.plan, words, request.prompt, image)
        if (room := self.plan.data.seq_length - len(tokens)) < 1:
            raise DataError(
                f"the prompt takes {len(tokens)} tokens, and the run's --seq-length is {len(tokens) + room}"
            )
        ids = torch.tensor([tokens])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if request.image:
            inputs |= self.image_inputs(picture.fields, ids)
            inputs["input_ids"] = ids.masked_fill(ids < 0, network.config.image_token_id)
        limits = {
            "max_new_tokens": min(request.steps or REPLY_TOKENS, room),
            "eos_token_id": ends,
            "pad_token_id": ends[0],
        }
        output = network.generate(**{name: value.cuda() for name, value in inputs.items()}, **limits, do_sample=False)
        return words.tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)
