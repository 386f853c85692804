"""Train a LoRA adapter for the drafter."""
