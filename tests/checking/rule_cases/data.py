"""Data, and the batch for each device."""

SHARE = "--per-device-batch-size"
BROKEN = [
    ("sample-options", "flux --skip-bad", "no effect on synthetic batches"),
    ("sample-options", "llm --no-data-check", "no effect on synthetic batches"),
    ("sample-options", "llm --no-pack", "no effect on synthetic batches"),
    ("sample-options", "flux --buckets", "no effect on synthetic batches"),
    ("markup", "llm --chat-template a.jinja --family-markup --data a.jsonl", "both say how"),
    ("packing", "llm --pad-to-length --pack --data chats.jsonl", "needs batches of one form"),
    ("packing", "llm --model llama3-8b --cuda-graphs --pack --data chats.jsonl", "needs batches of one form"),
    ("packing", "llm --model llama3-8b --tp 2 --tp-comm-overlap --no-pack --data chats.jsonl", "batches of one form"),
    ("mixture", "flux --buckets --data photos=3,drawings=1", "takes one source"),
    ("mixture", "llm --pack --data web.bin=3,chats.jsonl=1", "web.bin is one stream of tokens"),
    ("length", "llm --epochs 2", "needs --data that can be read"),
    ("length", "llm --max-steps 5 --max-tokens 1000", "both set the length"),
    ("length", "flux --max-tokens 1000", "is for language models"),
    ("encode-once", "flux --encode-once", "no effect without images"),
    ("validation", "llm --val-every 2", "no effect without --val-data"),
    ("validation", "llm --val-fraction 0.1", "synthetic batches"),
    ("validation", "llm --data a --val-data b --val-fraction 0.1", "both choose"),
    ("validation", "llm --data a --val-fraction 0.1 --val-every 50 --max-steps 20", "comes after"),
    ("guidance", "flux --model flux-schnell --guidance 1", "no guidance embedding"),
    ("references", "diffusion --model qwen-image-edit --references 0", "starts from an image, and has none"),
    ("references", "flux --model flux-kontext --references 2", "takes 1 reference image, not 2"),
    ("references", "diffusion --model wan2.2-5b --references 1 --frames 1", "nothing to follow its first"),
    ("train-text-encoder", "diffusion --model sdxl -f lora --train-text-encoder", "needs images with their captions"),
    ("encoders", "flux --encoded", "no effect on synthetic batches"),
    ("per-device-batch", f"diffusion --model sdxl {SHARE} 0.25", "plain torch layers"),
    ("per-device-batch", f"diffusion --model wan-14b {SHARE} 0.3", "0.3 x 1 (devices) = 0.3 samples"),
    ("per-device-batch", f"diffusion --model wan-14b {SHARE} 0.125", "needs --cp 8"),
    ("per-device-batch", f"diffusion --model wan-14b --num-gpus 2 {SHARE} 0.25", "on 2 x h100"),
    ("per-device-batch", f"llm --model llama3-8b {SHARE} 2 --global-batch-size 8", "is not --global-batch-size 8"),
    ("per-device-batch", f"flux --model flux-dev {SHARE} 3 --micro-batch-size 2", "2 (micro batch)"),
]
BROKEN += [("dpo", "llm --dpo-beta 0.2", "no effect"), ("tiles", "llama4 --max-tiles 4", "no effect")]
ON_FILES = {"own-class", "own-processor", "data-notes", "scheduler", "few-steps", "other-model", "trained-weights"}
