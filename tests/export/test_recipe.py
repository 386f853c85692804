import pytest

from cxrd_export.recipe import BUILT_IN_RECIPES, read_recipe
from cxrd_models.errors import ExportError


@pytest.mark.parametrize(
    ("name", "scorer_source", "drafter_source"),
    [
        ("starter", "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"),
        ("medimageinsight", "lion-ai/MedImageInsights", "google/flan-t5-small"),
        ("medimageinsight-xl", "lion-ai/MedImageInsights", "google/flan-t5-xl"),
        ("siglip", "google/siglip-base-patch16-224", "google/flan-t5-small"),
        ("medsiglip", "google/medsiglip-448", "google/flan-t5-small"),
    ],
)
def test_built_in_recipe_has_expected_sources(name, scorer_source, drafter_source):
    recipe = read_recipe(name)
    assert (recipe.name, recipe.scorer.source, recipe.drafter.source) == (name, scorer_source, drafter_source)


def test_recipe_with_local_source_inherits_digests_and_published_embeddings(tmp_path):
    (tmp_path / "site.toml").write_text('extends = "medimageinsight-xl"\n[scorer]\nsource = "./weights"')
    recipe = read_recipe(str(tmp_path / "site.toml"))
    assert recipe.name == "site"
    assert recipe.scorer.source == str(tmp_path / "weights")
    assert recipe.scorer.attribution.name == "weights"
    assert (len(recipe.scorer.sha256), len(recipe.scorer.published_embeddings)) == (4, 5)
    assert (recipe.drafter.source, recipe.drafter.adapter) == ("google/flan-t5-xl", None)


def test_relative_path_resolves_against_recipe_that_contains_it(tmp_path):
    (tmp_path / "base" / "lora").mkdir(parents=True)
    (tmp_path / "base" / "parent.toml").write_text('extends = "starter"\n[drafter]\nadapter = "lora"')
    (tmp_path / "child.toml").write_bytes(b'\xef\xbb\xbfextends = "base/parent.toml"\r\n')
    assert read_recipe(str(tmp_path / "child.toml")).drafter.adapter == str(tmp_path / "base" / "lora")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "starter"\n[scorer]\nadaptor = "x"', "scorer.adaptor: Extra inputs"),
        ('extends = "starter"\n[scorer]\nfamily = "clip"', "scorer.family"),
        ('extends = "starter"\nscorer = 3', "scorer: "),
        ('extends = "starter"\n[drafter]\nadapter = ""', "drafter.adapter"),
        ('extends = "site.toml"', "extends itself"),
        ('extends = "startr"', f"no recipe startr.*{', '.join(BUILT_IN_RECIPES)}"),
        ("[scorer", "not valid TOML"),
        ("", "scorer: Field required"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(ExportError, match=message):
        read_recipe(str(tmp_path / "site.toml"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[scorer]\nreport_prompts = "own.csv"', True),
        ('[drafter]\ncorpus = "own.jsonl"', True),
        ('private = false\n[drafter]\ncorpus = "own.jsonl"', False),
        ('[scorer]\nviews = "all"', False),
    ],
)
def test_recipe_with_own_reports_is_private_by_default(tmp_path, content, expected):
    (tmp_path / "site.toml").write_text(f'extends = "siglip"\n{content}')

    assert read_recipe(str(tmp_path / "site.toml")).private is expected
