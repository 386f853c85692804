import pytest

from cxrd_models.drafting.grounding.discrepancies import list_disagreements, list_masking_notes
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.results import Score
from tests.support.drafting import LEXICON, TEMPLATES

ONLY_IMAGE = TEMPLATES.findings.only_image.format("pneumonia")
ONLY_FINDINGS = TEMPLATES.findings.only_findings.format("pneumonia")


@pytest.mark.parametrize(
    ("findings", "score", "expected"),
    [
        ("The lungs are clear.", 0.9, (ONLY_IMAGE,)),
        ("No pneumonia.", 0.9, (ONLY_IMAGE,)),
        ("Left consolidation.", 0.1, (ONLY_FINDINGS,)),
        ("Possible pneumonia.", 0.9, ()),
        ("Pneumonia cannot be excluded.", 0.9, ()),
        ("The pneumonia has resolved.", 0.1, ()),
        ("No consolidation.", 0.1, ()),
    ],
)
def test_list_disagreements_compares_decision_with_findings(findings, score, expected):
    scores = {"Pneumonia": Score(score, threshold=0.5, calibrated=True)}
    assert list_disagreements(ParsedFindings(findings, LEXICON), scores, TEMPLATES) == expected


def test_list_masking_notes_names_illegible_findings():
    findings = ParsedFindings("Heart size is normal. _ pleural effusion _ pneum_rax. _ small left nodule.", LEXICON)
    assert list_masking_notes(findings, TEMPLATES) == (
        TEMPLATES.findings.masked,
        TEMPLATES.findings.illegible.format("effusion, pneumothorax"),
    )


def test_list_masking_notes_is_empty_without_mask():
    assert list_masking_notes(ParsedFindings("No effusion.", LEXICON), TEMPLATES) == ()
