"""NeMo's Llama 4, with its vision tower or without."""

from nemo.collections.llm.gpt.model.llama import Llama4Config
from nemo.collections.vlm.llama4.model.base import Llama4OmniBaseModel, Llama4OmniConfig
from nemo.collections.vlm.llama4.model.vision import Llama4VisionConfig
from PIL import Image
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.data.processors import llama4_processor
from recipes.backend.kernels.layers import has_transformer_engine
from recipes.backend.models.base import shared_config
from recipes.backend.models.experts import ModelWithExperts, experts_config
from recipes.backend.models.images import WithImages
from recipes.backend.models.language import decoder_config, projector_config, stage_of, vision_config
from recipes.backend.patches.nemo import scale_rotary_embedding
from recipes.models.llama4 import Llama4
from recipes.models.transformer import Grid
from recipes.spec.data import TextOrConversations
from recipes.spec.plan import Plan


class Network(WithImages, Llama4OmniBaseModel):
    def see(self, images: Tensor) -> Tensor:  # type: ignore[override]
        return self.vision_projection(self.vision_model(images)).flatten(0, 1)


class Llama4Model(ModelWithExperts):
    plan: Plan[Llama4, TextOrConversations]
    balance_weight = 1e-3  # router_aux_loss_coef in Meta's published configs; NeMo's leave the loss off

    def __init__(self, plan: Plan[Llama4, TextOrConversations]) -> None:
        super().__init__(plan)
        llama = plan.architecture
        self.config = Llama4Config(
            **decoder_config(plan),
            **experts_config(plan, self.balance_weight),
            moe_shared_expert_intermediate_size=llama.expert_ffn,
            moe_layer_freq=[0, 1] * (llama.text.layers // 2) if llama.dense_every_other else 1,
            # The overlapped shared expert runs outside its layer's forward, where recompute cannot follow it.
            moe_shared_expert_overlap=has_transformer_engine() and plan.memory.recompute == "none",
            qk_l2_norm=llama.long_context,
        )
        if llama.vision:
            size = {"img_h": llama.image_size, "img_w": llama.image_size, "output_dim": llama.adapter_size}
            self.config = Llama4OmniConfig(
                language_transformer_config=self.config,
                # NeMo's vision norms have a tenth of the published epsilon.
                vision_transformer_config=vision_config(
                    plan, llama.vision, Llama4VisionConfig, layernorm_epsilon=1e-5, **size
                ),
                vision_projection_config=projector_config(plan, "mcore_affine", llama.adapter_size, bias=False),
                **shared_config(plan),
            )

    def network(self, vp_stage: int | None) -> nn.Module:
        if self.plan.architecture.vision:
            network = Network(self.config, **stage_of(vp_stage))
        else:
            network = super().network(vp_stage)
        if self.plan.architecture.long_context:
            scale_rotary_embedding(getattr(network, "language_model", network))
        return network

    def pixels(self, frames: list[Image.Image], grid: Grid) -> Sample:
        processor = llama4_processor(self.plan.architecture.image_size, self.plan.data.max_tiles)
        return {"images": [processor(frames, return_tensors="pt")["pixel_values"].float()]}
