"""Plans, checkpoints and Hugging Face's models on disk, as far as they can be known without torch."""
