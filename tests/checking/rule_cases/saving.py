"""Checkpoints and published weights."""

BROKEN = [
    ("schedule", "llm --lr-schedule constant --min-lr 0", "no effect on a constant rate"),
    ("schedule", "llm --warmup-steps 2 --warmup-ratio 0.1", "both set the warm-up"),
    ("saving", "llm --no-save --save-every 2", "needs checkpoints"),
    ("saving", "llm --stop-after 21", "after --max-steps 20"),
    ("init-from", "diffusion --model tiny-dit --init-from some/model", "neither transformers nor diffusers"),
]
ON_FILES = ["resume", "resume-course", "resume-changes", "resume-reading", "config-keys", "customize"]
