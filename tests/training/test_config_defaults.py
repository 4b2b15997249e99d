"""The libraries' configs. To remake their table after an upgrade, set MEGARECIPES_UPDATE_GOLDEN=1."""

import json
import os
from inspect import signature

from recipes.stored.configs import DEFAULTS
from tests.ranks import on_ranks

# The keys that every config has. Those of transformers 4 stay, since published files have them.
COMMON = set(json.loads(DEFAULTS.read_text())["common"]) - {"tie_word_embeddings"}


def defaults_of(cls, **sections):
    parameters = signature(cls.__init__).parameters.values()
    found = {
        each.name: each.default for each in parameters if each.default is not each.empty and each.name not in COMMON
    }
    return found | {name: defaults_of(section) for name, section in sections.items()}


def tables():
    import diffusers
    import transformers as hf
    from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

    composite = {
        hf.LlavaConfig: (hf.LlamaConfig, hf.CLIPVisionConfig),
        hf.Llama4Config: (hf.Llama4TextConfig, hf.Llama4VisionConfig),
        hf.Qwen2_5_VLConfig: (hf.Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig),
    }
    denoisers = (diffusers.FluxTransformer2DModel, diffusers.UNet2DConditionModel, diffusers.WanTransformer3DModel)
    denoisers += (
        diffusers.Flux2Transformer2DModel,
        diffusers.QwenImageTransformer2DModel,
        diffusers.ZImageTransformer2DModel,
    )
    found = {"common": sorted({*hf.PretrainedConfig().to_dict(), *COMMON, "tie_word_embeddings"})}
    found |= {
        cls.model_type: defaults_of(cls)
        for cls in (hf.LlamaConfig, hf.Llama4TextConfig, hf.Qwen3Config, hf.Qwen3MoeConfig)
    }
    found |= {cls.model_type: defaults_of(cls, text_config=a, vision_config=b) for cls, (a, b) in composite.items()}
    found |= {cls.__name__: defaults_of(cls) for cls in denoisers}
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(table)}" for name, table in found.items()) + "\n}\n"


def test_the_table_of_defaults_is_the_libraries():
    (text,) = on_ranks(1, tables)
    if os.getenv("MEGARECIPES_UPDATE_GOLDEN"):
        DEFAULTS.write_text(text)
    assert DEFAULTS.read_text() == text
