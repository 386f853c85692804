import random
import re
import tomllib
from pathlib import Path

import pytest

from cxrd_models.drafting.grounding.lexicon import Lexicon
from cxrd_models.errors import FindingsDeclinedError
from cxrd_models.results import Sentence
from tests.support.drafting import ALL_CLEAR, CORPUS, ground_draft, is_supported

CASES = tomllib.loads(Path(__file__).with_name("text_guard_cases.toml").read_text("utf-8"))
DRAFT_CASES = tomllib.loads(Path(__file__).with_name("draft_cases.toml").read_text("utf-8"))
RELEASED_LEXICON = Lexicon(Path(__file__).parents[3] / "released/bundle_1/bundle/drafter/lexicon.toml")
NORMAL_FINDINGS = "The lungs are clear. The heart is normal."
OTHERWISE_CLEAR = f"Otherwise n{ALL_CLEAR[1:]}"


@pytest.mark.parametrize(("findings", "expected"), [case for cases in DRAFT_CASES["drafts"].values() for case in cases])
def test_guard_drafts_without_model(findings, expected):
    assert ground_draft(findings).impression == expected
    assert ground_draft(findings, lexicon=RELEASED_LEXICON).impression == expected


@pytest.mark.parametrize(("findings", "reason"), DRAFT_CASES["declined"]["cases"])
def test_guard_declines_uncertain_correction(findings, reason):
    with pytest.raises(FindingsDeclinedError, match=reason):
        ground_draft(findings)


@pytest.mark.parametrize(("findings", "unsupported"), CASES["unsupported"])
def test_guard_removes_unsupported_sentences(findings, unsupported):
    assert [sentence for sentence in unsupported if is_supported(findings, sentence)] == []


@pytest.mark.parametrize(("findings", "sentence"), CASES["supported"])
def test_guard_retains_supported_sentence(findings, sentence):
    assert is_supported(findings, sentence)


@pytest.mark.parametrize("sentence", CASES["quoted"])
def test_guard_quotes_unrecognised_sentence_and_removes_all_clear(sentence):
    draft = ground_draft(f"{NORMAL_FINDINGS} {sentence}", f"{ALL_CLEAR} Normal chest.")

    assert re.sub(r"^(there is )?(the |an? )?", "", sentence.lower()) in draft.impression.lower()
    assert not re.search("(?i)no acute|normal chest", draft.impression)
    assert draft.guard_changed


@pytest.mark.parametrize(
    ("findings", "draft", "expected"),
    [
        ("Left pneumothorax.", "Pneumothorax.", "Left pneumothorax."),
        ("Left effusion. Right effusion.", "Right effusion.", "Left effusion. Right effusion."),
        ("Left opacity, likely pneumonia.", "Left opacity.", "Left opacity, likely pneumonia."),
        ("Mild cardiomegaly.", "Cardiomegaly. Mild cardiomegaly. Cardiomegaly.", "Mild cardiomegaly."),
        (NORMAL_FINDINGS, f"{ALL_CLEAR} No acute disease.", ALL_CLEAR),
        (NORMAL_FINDINGS, "Left effusion. Otherwise, no acute disease.", "No acute disease."),
        (NORMAL_FINDINGS, "1. Left effusion. 2. Normal chest.", "1. Normal chest."),
        (f"{NORMAL_FINDINGS} Thoracic spondylosis.", "Normal chest.", ALL_CLEAR),
        (f"{NORMAL_FINDINGS} Old rib fracture.", ALL_CLEAR, f"Old rib fracture. {ALL_CLEAR}"),
        (f"{NORMAL_FINDINGS} Mild basal atelectasis.", ALL_CLEAR, f"Mild basal atelectasis. {OTHERWISE_CLEAR}"),
        (f"{NORMAL_FINDINGS} The effusion has resolved.", ALL_CLEAR, f"Effusion has resolved. {OTHERWISE_CLEAR}"),
        (NORMAL_FINDINGS, "Clear lungs.", "Clear lungs."),
        (f"{NORMAL_FINDINGS} Miliary tuberculosis.", OTHERWISE_CLEAR, "Miliary tuberculosis."),
        ("No acute cardiopulmonary disease.", ALL_CLEAR, ALL_CLEAR),
        ("Lungs clear.", ALL_CLEAR, "Lungs clear."),
        ("Heart normal. No effusion.", ALL_CLEAR, "Heart normal. No effusion."),
        ("Left PICC ends in the SVC.", ALL_CLEAR, "Left PICC ends in the SVC."),
        (f"{NORMAL_FINDINGS} There is a XXXX in the left lung.", ALL_CLEAR, "[…] in the left lung."),
        ("XXXX left opacity XXXX represents atelectasis.", "", "Left opacity possibly represents atelectasis."),
    ],
)
def test_guard_merges_required_and_drafted_sentences(findings, draft, expected):
    assert ground_draft(findings, draft).impression == expected


def test_guard_records_origin_and_evidence_of_each_sentence():
    findings = "The heart is enlarged. No effusion. There is a left pneumothorax."
    assert ground_draft(findings, "Cardiomegaly.").sentences == (
        Sentence("Left pneumothorax.", "findings", ("There is a left pneumothorax",)),
        Sentence("Cardiomegaly.", "model", ("The heart is enlarged",)),
    )
    assert not ground_draft(findings, "Left pneumothorax. Cardiomegaly.").guard_changed


@pytest.mark.parametrize("masked", ["There _ effusion or pneumothorax.", "The heart is _ enlarged.", "Large _."])
def test_guard_states_neither_finding_nor_all_clear_for_illegible_sentence(masked):
    assert ground_draft(f"{NORMAL_FINDINGS} {masked}", ALL_CLEAR).impression == "Lungs are clear. Heart is normal."


def test_guard_repairs_masked_word_only_if_one_term_matches():
    assert ground_draft("Normal mediastinum. Mild cardiom_ly.").impression == "Mild cardiomegaly."
    # "_usion" matches both "effusion" and "contusion".
    assert "usion" not in ground_draft("Normal mediastinum. Small left _usion.").impression


def test_guard_removes_finding_whose_negation_may_be_masked():
    findings = "Heart size is normal. _ pleural effusion _ pneum_rax. _ small left nodule."
    assert ground_draft(findings, "Pleural effusion.").impression == "[\N{HORIZONTAL ELLIPSIS}] small left nodule."


def test_lexicon_adds_required_findings_and_cannot_weaken_guard(tmp_path):
    (tmp_path / "lexicon.toml").write_text("""
        terms.important = { granuloma = "granuloma" }
        terms.incidental = { pneumothorax = "pneumothorax" }
        roles = { filler = "pneumothorax" }
    """)
    lexicon = Lexicon(tmp_path / "lexicon.toml")

    assert ground_draft(f"{NORMAL_FINDINGS} Calcified granuloma.").impression == ALL_CLEAR
    assert ground_draft(f"{NORMAL_FINDINGS} Calcified granuloma.", "", lexicon).impression == "Calcified granuloma."
    assert ground_draft(f"{NORMAL_FINDINGS} No granuloma.", "", lexicon).impression == ALL_CLEAR
    assert ground_draft(f"{NORMAL_FINDINGS} Pneumothorax.", ALL_CLEAR, lexicon).impression == "Pneumothorax."


EXAMPLES = [example for example in CORPUS if example.draft_input.findings]
PROSE_FINDINGS = [
    example.draft_input.findings for example in EXAMPLES if re.fullmatch(r"[\w ,.-]+", example.draft_input.findings)
]


def draft_or_none(findings, draft=""):
    try:
        return ground_draft(findings, draft).impression
    except FindingsDeclinedError:
        return None


def test_unknown_word_in_any_sentence_is_stated_and_forbids_all_clear():
    rng = random.Random(0)
    normal_findings = [findings for findings in PROSE_FINDINGS[:150] if draft_or_none(findings) == ALL_CLEAR]
    assert len(normal_findings) > 20
    for findings in normal_findings * 3:
        words = findings.split()
        words.insert(rng.randrange(1, len(words)), "quoxic")

        impression = ground_draft(" ".join(words), ALL_CLEAR).impression

        assert "quoxic" in impression.lower()
        assert ALL_CLEAR[1:] not in impression


@pytest.mark.parametrize("separator", [". ", ", ", "; ", " and ", " with ", " ", "\n"])
def test_finding_joined_to_any_sentence_is_stated(separator):
    rng = random.Random(separator)
    for findings in rng.sample(PROSE_FINDINGS, 25):
        sentence = rng.choice(findings.removesuffix(".").split(". "))
        parts = [sentence, "a small left pneumothorax"]
        rng.shuffle(parts)

        impression = draft_or_none(f"{NORMAL_FINDINGS} {separator.join(parts)}.", ALL_CLEAR)

        assert impression is None or "small left pneumothorax" in impression.lower(), parts


def test_guard_admits_no_side_or_number_from_another_report():
    rng = random.Random(0)
    for findings in rng.sample(PROSE_FINDINGS, 80):
        impression = draft_or_none(findings, rng.choice(EXAMPLES).impression) or ""

        assert set(re.findall(r"\b(?:left|right|\d+)\b", impression.lower())) <= set(
            re.findall(r"\w+", findings.lower())
        )


WORDS = re.findall(r"\S+", "no not left effusion heart enlarged is and or with but may this resolved in there 5 mm the")
WORDS += [
    "XXXX",
    "1.",
    "sorry",
    "scratch that",
    "Addendum:",
    "tube",
    "[x]",
    "[ ]",
    "Side:",
    "RIGHT",
    *'_,.;:()?/-|"\n\n',
]


def test_guard_returns_complete_sentences_for_random_words():
    rng = random.Random(0)
    for _ in range(300):
        findings, text = (" ".join(rng.choices(WORDS, k=rng.randrange(25))) for _ in range(2))
        try:
            draft = ground_draft(f"Lungs clear. {findings}", text)
        except FindingsDeclinedError:
            continue
        for sentence in draft.sentences:
            assert re.fullmatch(r"[^_]*[.?]\"?", sentence.text), findings
            assert "XXXX" not in sentence.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", ["no ", "lungs and ", "No effusion, ", "left, sorry, ", "a: ", "Nodule. ", "heart size, "]
)
@pytest.mark.timeout(60)  # a pattern that backtracks exponentially would never end
def test_repetitive_findings_keep_their_finding_or_are_declined(unit):
    for findings in (f"{unit * (9_000 // len(unit))}. Large mass.", f"{unit * 12}. Large mass. " * 20):
        draft = draft_or_none(findings)

        assert draft is None or "mass" in draft


@pytest.mark.parametrize(
    ("sentence", "is_all_clear"),
    [
        ("Cardiac contours are normal.", True),
        ("There has been interval CABG.", True),
        ("Lungs are hypoinflated but clear.", True),
        ("No pneumothorax following the biopsy.", True),
        ("No pneumothorax, pleural effusion, focal airspace consolidation.", True),
        ("The bones are intact, with mild spondylosis.", True),
        ("Minimal scarring at the left base.", True),
        ("Pleural effusion is not seen.", True),
        ("The enteric tube passes below the diaphragm.", True),
        ("CTR 12/29.", True),
        ("Extensive scarring is stable.", False),
        ("Markedly ectatic ascending aorta.", False),
        ("4 cm granuloma.", False),
        ("There has been a pneumothorax.", False),
        ("The right lung is partly expanded.", False),
        ("Expansion is limited on the left.", False),
        ("The PICC tip is out of the field of view.", False),
        ("Left-sided stomach in the chest.", False),
    ],
)
def test_only_a_harmless_sentence_allows_an_all_clear(sentence, is_all_clear):
    draft = draft_or_none(f"{sentence} The lungs are clear. The heart is normal.")

    assert ("No acute" in draft) is is_all_clear


def test_mask_before_a_quoted_finding_is_shown():
    draft = draft_or_none("The right port ends in the mid SVC_ _ pneumothorax.")

    assert draft.endswith("SVC [\N{HORIZONTAL ELLIPSIS}] pneumothorax.")
