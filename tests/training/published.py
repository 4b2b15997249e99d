"""Tiny models of transformers and diffusers with the twins' dimensions, written out here without our configs."""

TEXT = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
}
LLAMA = TEXT | {"intermediate_size": 192, "rms_norm_eps": 1e-5, "rope_theta": 500_000}
# As Llama 3.1's, for a context so short that these sequences reach all its bands.
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED["original_max_position_embeddings"] = 32
LLAMA4 = TEXT | {"intermediate_size": 96, "intermediate_size_mlp": 192, "num_local_experts": 4, "head_dim": 16}
LLAMA4 |= {"interleave_moe_layer_step": 2, "rope_scaling": SCALED}
QWEN3 = TEXT | {"head_dim": 16, "rope_theta": 1_000_000}
VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
PLACEHOLDER = 319


def _make(family, model):
    import diffusers
    import transformers as hf

    if model == "tiny-tied":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, tie_word_embeddings=True))
    if model == "tiny-qwen3":
        return hf.Qwen3ForCausalLM(hf.Qwen3Config(**QWEN3, intermediate_size=192))
    if model == "tiny-qwen3-moe":
        experts = {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
        return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**QWEN3, **experts))
    if family == "llm":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, rope_scaling=SCALED))
    if family == "neva":
        clip = hf.CLIPVisionConfig(**VISION, image_size=56, patch_size=14)
        return hf.LlavaForConditionalGeneration(
            hf.LlavaConfig(vision_config=clip, text_config=hf.LlamaConfig(**LLAMA), image_token_index=PLACEHOLDER)
        )
    if family == "llama4":
        vision = VISION | {
            "image_size": 112,
            "vision_output_dim": 64,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
        }
        return hf.Llama4ForConditionalGeneration(
            hf.Llama4Config(vision_config=vision, text_config=LLAMA4, image_token_index=264)
        )
    if family == "vlm":
        vision = {"depth": 6, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
        text = TEXT | {"intermediate_size": 192, "rms_norm_eps": 1e-6}
        text["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
        tokens = {"image_token_id": PLACEHOLDER, "vision_start_token_id": 260}
        config = hf.Qwen2_5_VLConfig(
            text_config=text, vision_config=vision | {"fullatt_block_indexes": [2, 5]}, **tokens
        )
        return hf.Qwen2_5_VLForConditionalGeneration(config)
    if family == "flux":
        sizes = {"joint_attention_dim": 64, "pooled_projection_dim": 32, "num_attention_heads": 2}
        return diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4, guidance_embeds=True, **sizes)
    if model == "tiny-wan":
        sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 192}
        return diffusers.WanTransformer3DModel(num_layers=3, **sizes)
    return diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64, 96),
        transformer_layers_per_block=(1, 1, 2),
        attention_head_dim=(2, 4, 6),
        cross_attention_dim=48,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )


def seeded_model(family, model):
    """No weight keeps a constant first value, behind which a wrong link could hide."""
    import torch

    torch.manual_seed(0)
    network = _make(family, model).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.7 * weight[0].numel() ** -0.5))
    return network


def outputs(family, network, batch, inputs, ours):
    """Our result for a microbatch, and the library's: the loss of each token, or what the denoiser predicts."""
    import torch

    if family == "diffusion":
        return ours, network(**inputs).sample
    if family == "flux":
        image, text = inputs["img"].transpose(0, 1), inputs["txt"].transpose(0, 1)
        positions = inputs["img_ids"][0], inputs["txt_ids"][0]
        theirs = network(image, text, inputs["y"], inputs["timesteps"], *positions, inputs["guidance"])
        return ours.transpose(0, 1), theirs.sample
    images = {
        "pixel_values": batch.get("images"),
        "image_grid_thw": torch.tensor([(1, 2 * h, 2 * w) for h, w, *_ in batch["grids"]])
        if "grids" in batch
        else None,
    }
    images["mm_token_type_ids"] = (batch["tokens"] < 0).int() if "grids" in batch else None
    tokens = torch.where(batch["tokens"] < 0, getattr(network.config, "image_token_id", 0), batch["tokens"])
    logits = network(input_ids=tokens, **{name: value for name, value in images.items() if value is not None}).logits
    theirs = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    trained = batch["loss_mask"].bool()
    return ours[trained], theirs[trained]
