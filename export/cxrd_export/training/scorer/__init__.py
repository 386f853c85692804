"""Train the scorer: a LoRA adapter for its image encoder, or a classifier."""
