"""Untuned Flan-T5 with greedy decoding. Each takes a prompt, and returns token IDs without the start and end tokens."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import CompileConfig, T5ForConditionalGeneration

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_BF16, PYTORCH_COMPILED, PYTORCH_FP32
from benchmarks.baselines.encoders import create_session_options
from benchmarks.inputs import MAX_NEW_TOKENS
from cxrd_models.environment import get_core_count

CTRANSLATE2_INT8 = "CTranslate2 int8"

_START_TOKEN_ID = 0
_END_TOKEN_ID = 1
_PADDED_PROMPT_LENGTH = 960  # a compiled graph has one shape, and MID-M's prompts are slightly shorter than this

Generator = Callable[[str], list[int]]


def get_generator_loaders(artifacts: ArtifactCache, model: str) -> dict[str, Callable[[], Generator]]:
    """Return a function that loads each baseline of `artifacts.device`, by name."""
    loaders: dict[str, Callable[[ArtifactCache, str], Generator]] = {
        PYTORCH_FP32: partial(_load_pytorch, dtype=torch.float32),
        PYTORCH_BF16: _load_pytorch,
    }
    if artifacts.device == "cpu":
        loaders |= {"Optimum fp32": _load_optimum, CTRANSLATE2_INT8: _load_ctranslate2}
    else:
        loaders[PYTORCH_COMPILED] = _load_compiled_pytorch
    return {name: partial(loader, artifacts, model) for name, loader in loaders.items()}


def load_tokenizer(artifacts: ArtifactCache, model: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(artifacts.get_t5_directory(model) / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


def strip_special_tokens(token_ids: list[int]) -> list[int]:
    """Remove the start and end tokens, which only some libraries return."""
    if token_ids[:1] == [_START_TOKEN_ID]:
        token_ids = token_ids[1:]
    return list(takewhile(lambda token_id: token_id != _END_TOKEN_ID, token_ids))


def _load_t5(artifacts: ArtifactCache, model: str, dtype: torch.dtype) -> Any:
    t5 = T5ForConditionalGeneration.from_pretrained(artifacts.get_t5_directory(model), dtype=dtype)
    return t5.to(artifacts.torch_device)


def _wrap_transformers_model(t5: Any, tokenizer: Tokenizer, **options: Any) -> Generator:
    @torch.inference_mode()
    def generate_tokens(prompt: str) -> list[int]:
        encoding = tokenizer.encode(prompt)
        input_ids = torch.tensor([encoding.ids], device=t5.device)
        attention_mask = torch.tensor([encoding.attention_mask], device=t5.device)
        (output_ids,) = t5.generate(input_ids, attention_mask=attention_mask, max_new_tokens=MAX_NEW_TOKENS, **options)
        return strip_special_tokens(output_ids.tolist())

    return generate_tokens


def _load_pytorch(artifacts: ArtifactCache, model: str, dtype: torch.dtype = torch.bfloat16) -> Generator:
    return _wrap_transformers_model(_load_t5(artifacts, model, dtype), load_tokenizer(artifacts, model))


def _load_compiled_pytorch(artifacts: ArtifactCache, model: str) -> Generator:
    t5 = _load_t5(artifacts, model, torch.bfloat16)
    tokenizer = load_tokenizer(artifacts, model)
    tokenizer.enable_padding(pad_to_multiple_of=_PADDED_PROMPT_LENGTH)
    # With a static cache, `generate` compiles the decoder step into a CUDA graph, but not the encoder.
    t5.encoder.compile(dynamic=False)
    compile_config = CompileConfig(dynamic=False)
    return _wrap_transformers_model(t5, tokenizer, cache_implementation="static", compile_config=compile_config)


def _load_optimum(artifacts: ArtifactCache, model: str) -> Generator:
    from optimum.exporters.onnx import main_export  # importing it patches transformers
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    def export_model(directory: Path) -> None:
        task = "text2text-generation-with-past"
        main_export(str(artifacts.get_t5_directory(model)), directory, task, no_post_process=True, do_validation=False)

    model_directory = artifacts.get_or_create(f"peers/{model}-optimum", export_model)
    t5 = ORTModelForSeq2SeqLM.from_pretrained(model_directory, session_options=create_session_options())
    return _wrap_transformers_model(t5, load_tokenizer(artifacts, model))


def _load_ctranslate2(artifacts: ArtifactCache, model: str) -> Generator:
    import ctranslate2  # not installed for the GPU parts

    def convert_model(directory: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(str(artifacts.get_t5_directory(model)))
        converter.convert(str(directory), quantization="int8")

    model_directory = artifacts.get_or_create(f"peers/{model}-ctranslate2", convert_model)
    translator = ctranslate2.Translator(str(model_directory), compute_type="int8", intra_threads=get_core_count())
    tokenizer = load_tokenizer(artifacts, model)

    def generate_tokens(prompt: str) -> list[int]:
        (result,) = translator.translate_batch(
            [tokenizer.encode(prompt).tokens], beam_size=1, max_input_length=0, max_decoding_length=MAX_NEW_TOKENS
        )
        return [tokenizer.token_to_id(token) for token in result.hypotheses[0]]

    return generate_tokens
