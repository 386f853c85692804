"""The implementations that a user could assemble without cxrd, each with its best settings and its own exporter."""

import sys

# OpenVINO reports every import and conversion through this package, and falls back to a stub without it.
sys.modules["openvino_telemetry"] = None

PYTORCH_FP32 = "PyTorch fp32"  # the reference for correctness
PYTORCH_BF16 = "PyTorch bf16"
PYTORCH_COMPILED = "PyTorch bf16, compiled"
