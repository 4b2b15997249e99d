"""Profiles, and other makers' devices."""

BROKEN = [
    ("record-details", "llm --torch-profile --profile-steps 2-3 --profile-start 2", "both choose the steps"),
    ("record-details", "llm --profile-steps 2-3", "without --torch-profile or --nsys"),
    ("record-details", "llm --profile-ranks 1", "or --memory-profile"),
    ("profile-range", "llm --torch-profile --profile-steps 19-21", "1 to 20"),
    ("profile-range", "llm --torch-profile --profile-steps 0-2", "1 to 20"),
    ("profile-range", "llm --torch-profile --profile-steps 5-3", "not one range"),
    ("profile-range", "llm --torch-profile --profile-steps 2,4", "not one range"),
    ("profile-range", "llm --torch-profile --profile-ranks 0,2", "from 0 to 1"),
    ("profile-range", "llm --torch-profile --profile-ranks first", "not a list"),
    ("one-profiler", "llm --model llama3-8b --nsys --torch-profile", "cannot share"),
    ("nvidia-only", "llm --model llama3-8b --gpu mi300x --nccl-ub", "--nccl-ub needs NVIDIA's"),
    ("nvidia-only", "llm --model llama3-8b --gpu mi300x --precision fp8", "--precision fp8"),
    ("nvidia-only", "diffusion --model sdxl --gpu mi300x --precision fp8", "--precision fp8"),
    ("nvidia-only", "llm --model llama3-8b --gpu gaudi3 --nsys", "gaudi3"),
    ("nvidia-only", "llm --model llama3-8b --gpu gaudi2 --cuda-graphs", "--cuda-graphs"),
    ("nvidia-only", "llm --model llama3-70b --gpu mi300x --sharp", "--sharp"),
    ("nvidia-only", "llm --model llama3-8b --gpu mi300x --vboost", "nvidia-smi"),
]
