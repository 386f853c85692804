"""Load models that are published in the transformers layout."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor
from transformers import SiglipModel, T5ForConditionalGeneration
from transformers.models.siglip.image_processing_siglip import SiglipImageProcessor

from cxrd_export.graphs import siglip
from cxrd_export.loaders.keys import require_matching_keys
from cxrd_export.loaders.towers import DualEncoder, ImageOutputs, set_fixed_length
from cxrd_models.errors import ExportError

SIGLIP_FILES = (
    "config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model*.safetensors*",
)
T5_FILES = ("config.json", "tokenizer.json", "model*.safetensors*")


def load_siglip(directory: Path) -> DualEncoder:
    """Load SigLIP, MedSigLIP or a fixed-resolution SigLIP 2."""
    model = load_pretrained(SiglipModel, directory)
    vision_config = model.config.vision_config
    processor = SiglipImageProcessor.from_pretrained(directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    pad_token = json.loads((directory / "tokenizer_config.json").read_bytes())["pad_token"]
    set_fixed_length(tokenizer, model.config.text_config.max_position_embeddings, pad_token)
    layer_count = vision_config.num_hidden_layers
    lora_layers = "|".join(map(str, range(layer_count // 3, layer_count)))

    def get_image_outputs(pixel_values: Tensor) -> ImageOutputs:
        outputs = model.vision_model(pixel_values)
        return ImageOutputs(outputs.pooler_output, outputs.last_hidden_state)

    return DualEncoder(
        model=model,
        get_image_outputs=get_image_outputs,
        # SigLIP was trained on padded text with no attention mask, and pools the last position.
        get_text_features=lambda input_ids, _: model.text_model(input_ids).pooler_output,
        add_image_tower=lambda layers, pixels: siglip.add_image_tower(layers, pixels, model.vision_model),
        tokenizer=tokenizer,
        embedding_size=vision_config.hidden_size,
        patch_shape=(model.vision_model.embeddings.num_patches, vision_config.hidden_size),
        image_size=vision_config.image_size,
        resampling=int(processor.resample),
        mean=processor.image_mean,
        std=processor.image_std,
        lora_target_pattern=rf"vision_model\.(head|encoder\.layers\.({lora_layers}))\..*\.(q_proj|v_proj|fc1|fc2)",
    )


def load_t5(directory: Path) -> Any:
    return load_pretrained(T5ForConditionalGeneration, directory)


def load_pretrained(model_class: Any, directory: Path) -> Any:
    expected_type = model_class.config_class.model_type
    try:
        actual_type = json.loads((directory / "config.json").read_bytes()).get("model_type")
        if actual_type != expected_type:
            raise ExportError(
                f"{directory} has model_type {actual_type}, expected {expected_type}. Correct the recipe's `source`."
            )
        model, loading_info = model_class.from_pretrained(
            directory, dtype="float32", use_safetensors=True, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise ExportError(
            f"The weights in {directory} cannot be loaded: {error} Download them again, in safetensors format."
        ) from error
    # transformers initialises missing weights randomly, and only logs a warning.
    require_matching_keys(f"The weights in {directory}", loading_info["missing_keys"], loading_info["unexpected_keys"])
    return model.eval().requires_grad_(False)
