"""Recipes, which specify the weights and data of a bundle. The field names are the released TOML keys."""

import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, ValidationError, ValidationInfo, field_validator, model_validator

from cxrd_export import DATA_DIRECTORY
from cxrd_models.bundle.manifest import Activation, ModelAttribution, OutputKind, PromptConfig, StrictModel
from cxrd_models.bundle.reader import DRAFTER, SCORER, Bundle, hash_directory, hash_file, hash_json
from cxrd_models.drafting.grounding.lexicon import LEXICON_FILE
from cxrd_models.drafting.retrieval import CORPUS_FILE
from cxrd_models.errors import ExportError
from cxrd_models.scoring.prompts import REPORT_PROMPTS_FILENAME
from cxrd_models.text_files import read_utf8_file
from cxrd_models.types import AugmentationMode

_PACKAGE_DIRECTORY = Path(__file__).parent
BUILT_IN_RECIPES = {path.stem: path for path in sorted(_PACKAGE_DIRECTORY.glob("recipes/*.toml"))}
_HUB_OR_PATH_KEYS = ("source", "adapter")
_PATH_KEYS = ("report_prompts", "fit", "image_tower", "corpus", "lexicon")
_REPORT_KEYS = {"report_prompts", "corpus"}  # these files may hold patients' reports

ScorerFamilyName = Literal["chest", "medimageinsight", "siglip"]
PIXEL_FILTER = "pixel_filter"  # the table of the vision-language model whose filter a classifier uses
_MODEL_TABLES = (SCORER, PIXEL_FILTER, DRAFTER)

_ImageSide = Annotated[int, Field(ge=8, le=4096)]
_Deviation = Annotated[FiniteFloat, Field(gt=0)]


class ModelRecipe(StrictModel):
    """The keys that `[scorer]` and `[drafter]` share."""

    source: str = Field(min_length=1)  # a Hub repository, or an absolute directory
    adapter: str | None = Field(None, min_length=1)  # a Hub repository, or an absolute directory
    precision: Literal["auto", "fp32"] = "auto"
    model_name: str | None = Field(None, min_length=1)  # by default that of `source`
    manufacturer: str = "Unknown"
    licence: str = "Not stated"
    sha256: dict[str, str] = Field(default_factory=dict)

    @property
    def attribution(self) -> ModelAttribution:
        """The model's name for reports, which must not disclose paths of the machine that exported it."""
        name = self.model_name or (Path(self.source).name if Path(self.source).is_absolute() else self.source)
        return ModelAttribution(
            name=f"{name} + LoRA" if self.adapter else name, manufacturer=self.manufacturer, licence=self.licence
        )


class ScorerRecipe(ModelRecipe):
    family: ScorerFamilyName
    image_tower: str | None = Field(None, min_length=1)  # the weights file of the family `chest`
    views: AugmentationMode | None = None
    gate: bool = True  # whether the out-of-distribution filter tests the embedding
    report_prompts: str = Field(str(DATA_DIRECTORY / REPORT_PROMPTS_FILENAME), min_length=1)
    fit: str | None = Field(None, min_length=1)
    published_embeddings: dict[str, tuple[float, float, float, float, float, float]] = Field(default_factory=dict)


class ClassifierRecipe(ModelRecipe):
    """`[scorer]` for an ONNX classifier. `source` is its file."""

    family: Literal["classifier"]
    adapter: None = None
    views: AugmentationMode | None = None
    fit: str | None = Field(default=None, min_length=1)
    labels: list[str] = Field(min_length=1)  # in the order of the outputs
    observations: dict[str, str] = Field(default_factory=dict)  # by label
    # These two, and the normalisation, have no default: a wrong one would give plausible scores.
    outputs: OutputKind
    activation: Activation
    range: tuple[FiniteFloat, FiniteFloat] | None = None  # the inputs for black and for white
    mean: FiniteFloat | list[FiniteFloat] | None = None  # for values from 0 to 1
    std: _Deviation | list[_Deviation] | None = None
    input_size: _ImageSide | tuple[_ImageSide, _ImageSide] | None = None  # by default the graph's
    channels: Literal[1, 3] | None = None  # by default the graph's
    resampling: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    output_name: str | None = Field(default=None, min_length=1)  # needed if the graph has several outputs
    feature_map_name: str | None = Field(default=None, min_length=1)  # any value of the graph, to learn regions from

    @model_validator(mode="after")
    def _validate_normalisation(self) -> Self:
        provided_keys = [key for key in ("range", "mean", "std") if getattr(self, key) is not None]
        if provided_keys not in (["range"], ["mean", "std"]) or (self.range and self.range[0] == self.range[1]):
            raise ValueError("give either `range`, with two different values, or both `mean` and `std`")
        return self

    @property
    def input_shape(self) -> tuple[int, int] | None:
        """The height and the width."""
        return (self.input_size, self.input_size) if isinstance(self.input_size, int) else self.input_size

    def compute_normalisation(self) -> tuple[list[float], list[float]]:
        """Return the mean and the deviation, each with one value or with one for each channel."""
        if self.range:
            black, white = self.range
            return [black / (black - white)], [1 / (white - black)]
        assert self.mean is not None
        assert self.std is not None
        mean, std = (value if isinstance(value, list) else [value] for value in (self.mean, self.std))
        return mean, std


class DrafterRecipe(ModelRecipe):
    corpus: str = Field(str(DATA_DIRECTORY / CORPUS_FILE), min_length=1)
    lexicon: str = Field(str(DATA_DIRECTORY / LEXICON_FILE), min_length=1)
    method: PromptConfig = PromptConfig()


class Recipe(StrictModel):
    name: str
    caveat: str | None = None
    private: bool = False
    scorer: ScorerRecipe | ClassifierRecipe
    pixel_filter: ScorerRecipe | None = Field(None, validate_default=True)
    drafter: DrafterRecipe

    @field_validator("scorer", mode="before")
    @classmethod
    def _validate_by_family(cls, table: object) -> ModelRecipe:
        """A plain union would report the errors of both classes."""
        if isinstance(table, ModelRecipe):
            return table
        return (ClassifierRecipe if _is_classifier(table) else ScorerRecipe).model_validate(table)

    @field_validator("pixel_filter")
    @classmethod
    def _require_filter_for_classifier(cls, table: ScorerRecipe | None, info: ValidationInfo) -> ScorerRecipe | None:
        is_classifier = isinstance(info.data.get(SCORER), ClassifierRecipe)
        if is_classifier and table is None:
            raise ValueError(
                "a classifier cannot recognise laterals or other body parts, so it needs another model's pixel filter; "
                'add `extends = "starter"`'
            )
        if table and not is_classifier and SCORER in info.data:
            raise ValueError('this table is only for a scorer with family = "classifier"')
        return table


def _is_classifier(table: object) -> bool:
    return isinstance(table, dict) and table.get("family") == "classifier"


def read_recipe(name: str) -> Recipe:
    """Read and validate `name`, which is a built-in recipe, a TOML file or a bundle directory."""
    try:
        return Recipe.model_validate(_read_with_parents(name, Path(), ()))
    except ValidationError as error:
        details = "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        raise ExportError(f"The recipe {name} is not valid. {details}. See docs/export.md for its keys.") from None


def compute_recipe_fingerprint(name: str) -> str:
    """Return a cache key that covers the built-in recipe `name`, the packaged data, the graph code and the version."""
    graph_code_digests = [hash_file(path) for path in sorted(_PACKAGE_DIRECTORY.glob("graphs/*.py"))]
    recipe_digest = hash_file(BUILT_IN_RECIPES[name])
    return hash_json([recipe_digest, hash_directory(DATA_DIRECTORY), graph_code_digests, version("cxrd")])


def _read_with_parents(name: str, base_directory: Path, visited_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Return the content of the recipe `name`, merged over that of the recipe which it `extends`."""
    path = BUILT_IN_RECIPES.get(name) or (base_directory / Path(name).expanduser()).resolve()
    if path in visited_paths:
        raise ExportError(f"The recipe {path} extends itself. Change its `extends`.")
    if path.is_dir():
        bundle = Bundle(path)
        bundle.verify_files()
        return _resolve_paths({**bundle.manifest.recipe, "private": bundle.manifest.private}, path)
    try:
        content = _resolve_paths(tomllib.loads(read_utf8_file(path)), path.parent)
    except FileNotFoundError:
        raise ExportError(
            f"There is no recipe {name}. Give a TOML file, a bundle, or one of {', '.join(BUILT_IN_RECIPES)}."
        ) from None
    except ValueError as error:
        raise ExportError(f"The recipe {path} is not valid TOML: {error}.") from None

    parent = {}
    if "extends" in content:
        parent = _read_with_parents(str(content.pop("extends")), path.parent, (*visited_paths, path))
    if _is_classifier(content.get(SCORER)) and SCORER in parent and not _is_classifier(parent[SCORER]):
        # The parent's scorer remains only as the pixel filter, so its keys and its caveat do not describe this one.
        parent[PIXEL_FILTER] = parent.pop(SCORER)
        parent.pop("caveat", None)
    merged = {**parent, "name": path.stem, **content}
    for table_name in _MODEL_TABLES:
        if isinstance(content.get(table_name), dict):
            if "private" not in content and content[table_name].keys() & _REPORT_KEYS:
                merged["private"] = True
            merged[table_name] = {**(parent.get(table_name) or {}), **content[table_name]}
            if merged[table_name].get("adapter") is False:  # TOML has no null
                del merged[table_name]["adapter"]
    return merged


def _resolve_paths(content: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Make the paths in `content` absolute, so that a recipe in another directory can extend it."""
    tables = [content[name] for name in _MODEL_TABLES if isinstance(content.get(name), dict)]
    for table in tables:
        for key in (*_HUB_OR_PATH_KEYS, *_PATH_KEYS):
            value = table.get(key)
            if not value or not isinstance(value, str):
                continue
            path = base_directory / Path(value).expanduser()
            if key in _PATH_KEYS or value.startswith((".", "/", "~")) or path.exists():
                table[key] = str(path.resolve())
    return content
