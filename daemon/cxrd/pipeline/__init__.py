"""Stage 2: decide what happens to each queued instance and each study. `serve` and `batch` both run this."""
