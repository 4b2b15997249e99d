"""Sampling, and LoRA's options."""

BROKEN = [
    ("sampling", "flux --sample-every 2", "no effect without --sample-prompt"),
    ("sampling", "flux --sample-prompt cat", "synthetic batches"),
    ("sampling", "diffusion --model tiny-dit --sample-prompt cat", "no pipeline that samples"),
    ("lora", "flux --finetune lora --lora-targets mlp --lora-separate", "divides none"),
    ("lora", "llm --lora-dropout 0.1", "without LoRA"),
    ("lora", "llm --finetune lora --lora-targets modulation", "no modulation layers"),
    ("lora", "diffusion --model tiny-dit --finetune lora --lora-targets mlp", "gates start at zero"),
    ("lora", "flux --finetune lora --lora-tokens 1", "needs a language model"),
    ("lora", "llm --model tiny --finetune lora --init-from some/model --lora-tokens 1,320", "from 0 to 319"),
    ("token-split", "flux --cp 2 --text-length 31", "does not divide 31"),
    ("ema", "flux --ema 0.9 --no-save", "saves no checkpoint"),
    ("init-vision", "neva --init-vision some/clip", "needs a language model"),
]
ON_FILES = ["sampling-files", "init-adapter", "unused-parts", "references"]
