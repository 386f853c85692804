"""Train LoRA adapters."""
