"""Types that the manifest and the command line share. This module must stay fast to import."""

from typing import Literal

Device = Literal["cpu", "cuda", "tensorrt"]
AugmentationMode = Literal["single", "all", "filtered", "adaptive"]  # `views` in recipes, manifests and options
