"""The schema of a bundle's manifest.json. Field names are JSON keys, and are part of the bundle's identity."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from cxrd_models.types import AugmentationMode, Device

FORMAT_VERSION = 2

Precision = Literal["int8", "fp16", "fp32"]
OutputKind = Literal["logits", "probabilities"]
Activation = Literal["sigmoid", "softmax"]


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Parity(StrictModel):
    """The largest difference between an exported graph and PyTorch, and the device on which it was measured."""

    measure: str
    value: float
    limit: float
    device: Device

    @property
    def is_within_limit(self) -> bool:
        return self.value <= self.limit  # False for NaN


class ModelAttribution(StrictModel):
    name: str
    manufacturer: str
    licence: str


class ClassifierSignature(StrictModel):
    """How an image becomes a classifier's input, and what its outputs mean."""

    input_name: str
    input_size: tuple[int, int]  # height and width
    channels_last: bool  # of the input and the feature map
    resampling: int  # a PIL.Image.Resampling
    mean: tuple[float, ...]  # of each channel, for values from 0 to 1
    std: tuple[float, ...]
    output_name: str
    outputs: OutputKind
    activation: Activation
    output_indices: dict[str, list[int]]  # by observation, in alphabetical order
    feature_map_name: str | None


class ClassifierSettings(StrictModel):
    signature: ClassifierSignature
    pixel_filter: "ScorerSettings"  # of the vision-language model whose filter the classifier uses


class ScorerSettings(StrictModel):
    source: ModelAttribution
    precision: Precision
    image_parity: Parity
    text_parity: Parity | None = None
    image_size: int
    resampling: int  # a PIL.Image.Resampling
    logit_scale: float = 1
    weights_digest: str  # of the source weights and their adapter; independent of the device
    templates: tuple[str, ...] = ()  # `{}` is replaced by an observation's name
    views: AugmentationMode
    classifier: ClassifierSettings | None = None  # if set, the scorer has no text encoder and no prompts

    @model_serializer(mode="wrap")
    def _omit_absent_keys(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A key that format 1 lacks would change the identity of its scorer when `adapt drafter` copies it."""
        return {key: value for key, value in serialise(self).items() if value is not None}


class PromptConfig(StrictModel):
    """How the drafter's prompt is built. The defaults are MID-M as published."""

    prompt: Literal["mid-m", "compact"] = "mid-m"
    description: Literal["sentences", "percentages"] = "sentences"
    shots: int = Field(default=2, ge=0, le=2)
    text: bool = True  # whether the prompt includes the findings text
    image: bool = True  # whether the prompt includes image descriptions
    candidates: int = Field(default=0, ge=0, le=32)  # the number of retrieved impressions reranked with the model's
    prompt_tokens: int = Field(default=1536, ge=64, le=4096)
    max_new_tokens: int = Field(default=96, ge=1, le=512)


class DrafterSettings(StrictModel):
    source: ModelAttribution
    precision: Precision
    parity: Parity
    start_token: int
    end_token: int
    method: PromptConfig


class Manifest(StrictModel):
    format_version: int = FORMAT_VERSION
    name: str
    caveat: str | None
    private: bool  # whether the bundle holds data derived from a site's patients
    device: Device
    scorer: ScorerSettings
    drafter: DrafterSettings
    recipe: dict[str, Any]  # lets `cxrd export` rebuild the bundle
    files: dict[str, str]  # the SHA-256 of each file, by its relative path
