"""Models with seeded random weights. They test integration and parity, and cannot recognise any finding."""

import json
import string
from concurrent.futures import ThreadPoolExecutor

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, T5Config, T5ForConditionalGeneration

VOCABULARY = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_letters, *string.punctuation]
_FLAN_T5_OPTIONS = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}


def _save_tokenizer(directory):
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in VOCABULARY], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(VOCABULARY[:3])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))


def save_siglip(directory, seed=0, *, full_size=False):
    """Save a tiny SigLIP. With `full_size`, its image tower has the dimensions of SigLIP base."""
    torch.manual_seed(seed)
    dimensions = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = SiglipConfig(
        text_config={**dimensions, "vocab_size": len(VOCABULARY), "projection_size": 768 if full_size else 64},
        vision_config={} if full_size else {**dimensions, "image_size": 64},
    )
    model = SiglipModel(config)
    model.logit_scale.data.fill_(4.0)
    model.save_pretrained(directory)
    image_size = config.vision_config.image_size
    SiglipImageProcessor(size={"height": image_size, "width": image_size}).save_pretrained(directory)
    _save_tokenizer(directory)
    return directory


def save_t5(directory, seed=0):
    torch.manual_seed(seed)
    config = T5Config(
        vocab_size=len(VOCABULARY), d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, **_FLAN_T5_OPTIONS
    )
    model = T5ForConditionalGeneration(config)
    model.lm_head.weight.data *= 0.3
    model.save_pretrained(directory)
    _save_tokenizer(directory)
    return directory


def create_random_t5(config):
    """Create a T5 of any size in seconds.

    With the default initialisation, a deep T5 repeats one token with such confidence that rounding errors fail parity.
    """
    with torch.device("meta"):
        model = T5ForConditionalGeneration(config)
    gain_by_module = {"q": config.d_kv**-0.5, "lm_head": 3}
    std_by_module = {"shared": 8, "relative_attention_bias": 1}
    parameters = dict(model.named_parameters())

    def create_tensor(seed, parameter_name):
        module_name, shape = parameter_name.split(".")[-2], parameters[parameter_name].shape
        if len(shape) == 1:
            return torch.ones(shape)
        std = std_by_module.get(module_name) or gain_by_module.get(module_name, 1) * shape[1] ** -0.5
        return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(seed))

    with ThreadPoolExecutor() as executor:
        tensors = executor.map(create_tensor, range(len(parameters)), parameters)
    model.load_state_dict(dict(zip(parameters, tensors, strict=True)), strict=False, assign=True)
    return model.eval().requires_grad_(False)


def save_flan_t5(directory, **config_overrides):
    """Save a T5 with the dimensions of `flan-t5-small`."""
    dimensions = {"d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8, "vocab_size": 32128}
    create_random_t5(T5Config(**dimensions | _FLAN_T5_OPTIONS | config_overrides)).save_pretrained(directory)
    _save_tokenizer(directory)
    return directory


def write_recipe(path, scorer, drafter):
    """Write a recipe with the tables `scorer` and `drafter`, whose values may be paths. Returns `path` as a str."""
    tables = {"scorer": {"family": "siglip", "gate": False, **scorer}, "drafter": drafter}
    lines = ['caveat = "These models have random weights."']
    for table_name, table in tables.items():
        lines.append(f"[{table_name}]")
        lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]
    path.write_text("\n".join(lines))
    return str(path)
