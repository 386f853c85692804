import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrd_models.report_text import ReportSections, split_sections
from tests.support.requirements import require_shared_path

FINDINGS_TEXT = "Small right pleural effusion. The heart is enlarged."
IMPRESSION_TEXT = "Right effusion."


@pytest.mark.parametrize(
    "layout",
    [
        "FINDINGS: {findings}\nIMPRESSION: {impression}",
        "Findings: {findings} Impression: {impression}",
        "findings : {findings} impression : {impression}",
        "Findings:{findings}Impression:{impression}",
        "\ufeffFindings\r\n\r\n{findings}\r\n\r\nConclusion\r\n{impression}\r\n",
        "report\n{findings}\nopinion\n{impression}",
        "# Chest X-ray\n## Findings\n{findings}\n## Impression\n{impression}",
        "**Findings:** {findings}\n**Impression**: {impression}",
        "Findings\n========\n{findings}\n\n-----\nSummary\n-------\n{impression}",
        "1. History: Cough.\n2. Findings: {findings}\n3. Assessment: {impression}",
        "I. Description: {findings} II. Conclusion: {impression}",
        "FINDINGS - {findings}\nIMPRESSION - {impression}",
        "Finding(s):- {findings}\nImpression(s):- {impression}",
        "FINDINGS {findings}\nIMPRESSION {impression}",
        "{findings}\nIMPRESSION: {impression}",
        "CHEST, PA AND LATERAL\n\n{findings}\n\nIMPRESSION: {impression}",
        "IMPRESSION: {impression}\n\nHISTORY: Pneumonia.\nFINDINGS: {findings}",
        "IMPRESSION: {impression}\n\n{findings}",
        "IMPRESSION: {impression}\nCOMPARISON: None.\n{findings}",
        "Impression\n{impression}\nNarrative\nEXAM: XR CHEST 2 VIEWS\n"
        "INDICATION: Cough. Pneumonia.\nFINDINGS: {findings}",
        "Report:\nChest PA\nFindings: {findings}\nImpression: {impression}",
        "Interpretation: {findings}\nImpression: {impression}",
        "Findings: {findings}\nInterpretation: {impression}",
        "Assessment: {findings}\nImpression: {impression}",
        "Diagnosis: Pneumonia\nFindings: {findings}\nDiagnosis: {impression}",
        "Indication: cough Comparison: none Findings: {findings} Impression: {impression}",
        "CHEST PA AND LATERAL CLINICAL HISTORY: Pneumonia FINDINGS: {findings} IMPRESSION: {impression}",
        "indication: pneumonia findings: {findings} impression: {impression}",
        "History: There is a known pneumothorax.\nComparison: CT shows a mass.\n"
        "Findings: {findings}\nImpression: {impression}",
        "Previous findings: There is a pneumothorax.\nFindings: {findings}\nImpression: {impression}",
        "Findings: {findings}\nImpression: {impression}\nRecommendation: CT for the nodule.\nDictated by: A. Phantom",
        "Findings: {findings} Impression: {impression} Electronically signed by Dr. Phantom on 5/6/2024 10:15",
        "Findings: {findings}\nImpression: {impression}\n\nAda B. Phantom, M.D.\nPhantom Heart Hospital",
        "Findings: {findings}\nImpression: {impression}\n"
        "I have personally reviewed the images. If there is a question, call us.",
        "Findings: {findings}\nImpression: {impression}\nHistory: Cough. Pneumonia.",
        "CHEST X-RAY FOR PNEUMOTHORAX\nFindings: {findings}\nImpression: {impression}",
        "Pneumonia follow up\nProblem list: Left rib fracture.\nFindings: {findings}\nImpression: {impression}",
        "Patient: Ada Phantom\nProblem list: Pneumothorax\nFindings: {findings}\nImpression: {impression}",
        "History: Cough\nComments: Mass on an outside film\nFindings: {findings}\nImpression: {impression}",
        "History: Cough. Pneumonia.\nComment: {findings}\nImpression: {impression}",
        "Admitting Dx: Pneumonia\n{findings}\nPreliminary impression: {impression}",
        "Comparison: CT of 5/6/24, on which a mass is seen.\nFindings: {findings}\nImpression: {impression}",
        "Prior report:\nFindings: Mass.\nImpression: Cancer.\nFindings: {findings}\nImpression: {impression}",
        "Findings: {findings}\nImpression: {impression}\nPrior report (5/6/24):\nFindings: Mass.\nImpression: Cancer.",
        "Prior report:\nFindings: {findings}\nImpression: {impression}",
        "Findings: {findings}\nImpression: {impression}\nSigned by A\n"
        "We phone results such as pneumothorax. If there is a mass, call.",
        "PHANTOM HEART HOSPITAL\nRADIOLOGY REPORT\nPatient: Mass, Ada B.    MRN: 123\nD.O.B.: 3/4/1970\n"
        "Accession #: A1\nPriority: STAT\nExam date: 5/6/2024 10:15\n\nFINDINGS:\n{findings}\n\n"
        "IMPRESSION:\n{impression}\nPage 1 of 1",
    ],
)
def test_split_sections_returns_same_sections_for_common_layouts(layout):
    assert split_sections(layout.format(findings=FINDINGS_TEXT, impression=IMPRESSION_TEXT)) == ReportSections(
        FINDINGS_TEXT, IMPRESSION_TEXT
    )


UNLABELLED_FINDINGS = [
    *(FINDINGS_TEXT, "Cardiomegaly.", "Situs inversus.", "No Left effusion.", "Opacity, rule out pneumonia."),
    *("Cannot rule out pneumonia.", "Known mass, larger than before.", "Follow-up film shows a new effusion."),
]


@pytest.mark.parametrize(
    "preamble",
    [
        "Comparison: None. ",
        "Comparison: None\n",
        "COMPARISON:\nChest radiograph of May 6, 2024.\n\n",
        "Comparison: CT of 5/6/2024, which showed a pneumothorax. ",
        "Indication: cough\n",
        "Indication: Pneumonia. ",
        "History: Hepatitis C. ",
        "History: 54-year-old with fever. Known lung mass. Rule out pneumothorax. ?Pneumonia.\n",
        "History: Cough. Pneumonia. Technique: PA and lateral. Comparison: None. ",
        "Indication: Woman of 54 with three days of cough and a treated right\npneumothorax.\n",
        "Findings: Technique: Portable AP view. ",
        "Patient: Ada B. Phantom\nAccession: A1\n",
    ],
)
def test_split_sections_retains_unlabelled_findings_after_preamble(preamble):
    for findings in UNLABELLED_FINDINGS:
        assert split_sections(f"{preamble}{findings}") == ReportSections(findings, "")
        assert split_sections(f"{preamble}{findings}\nImpression: {IMPRESSION_TEXT}") == ReportSections(
            findings, IMPRESSION_TEXT
        )


@pytest.mark.parametrize(
    ("text", "findings", "impression"),
    [
        ("Comparison: There is a new 2.6 cm nodule.", "There is a new 2.6 cm nodule.", ""),
        ("Comparison:\nRight effusion.", "Right effusion.", ""),
        ("Indication:\nThe lungs are clear.", "The lungs are clear.", ""),
        ("Indication: cough Right lower lobe consolidation.", "Right lower lobe consolidation.", ""),
        ("Indication: cough. Known nodule has grown.", "Known nodule has grown.", ""),
        ("Indication: cough. Right effusion. Comparison: None.", "Right effusion.", ""),
        ("Findings: Edema. Comparison: Larger effusion. Mass.", "Edema.\nLarger effusion. Mass.", ""),
        ("Comparison: None\nLines/tubes: ETT low.\nFindings: Edema.", "Lines/tubes: ETT low.\nEdema.", ""),
        ("Large pneumothorax. Findings: called to the ward.", "Large pneumothorax.\ncalled to the ward.", ""),
        ("Critical result: Pneumothorax.\nFindings: Edema.", "Critical result: Pneumothorax.\nEdema.", ""),
        ("History: cough\nIncidental finding: nodule.\nFindings: Edema.", "Incidental finding: nodule.\nEdema.", ""),
        ("Findings: Edema.\nImpression: Edema.\nCRITICAL FINDING: Pneumothorax.", "Edema.\nPneumothorax.", "Edema."),
        ("Comparison: none, cardiomegaly.", "cardiomegaly.", ""),
        ("Comparison:\nNo Left effusion.", "No Left effusion.", ""),
        ("Comparison:\nRounded 1.4 cm focus.", "Rounded 1.4 cm focus.", ""),
        ("Indication: Rule out Left effusion\nEdema.", "Edema.", ""),
        ("Findings: Edema. Reviewed by us. Gas in neck.\nImpression: A.", "Edema.\nGas in neck.", "A."),
        ("Edema.\nImpression: A.\nSigned by B\nMediastinum shifted.", "Edema.\nMediastinum shifted.", "A."),
        (
            "Edema.\nImpression: A.\nAddendum 5/6/24 10:15 by Dr. B: situs inversus.",
            "Edema.\nAddendum: situs inversus.",
            "A.",
        ),
        (
            "Edema.\nImpression: A.\nSigned by B\nADDENDUM TO REPORT\nSitus inversus.",
            "Edema.\nAddendum: Situs inversus.",
            "A.",
        ),
        ("Edema.\nImpression: A.\nAddendum, there is a mass.", "Edema.\nAddendum: there is a mass.", "A."),
        ("Edema.\nImpression: A.\nAdditional findings: Mass.", "Edema.\nMass.", "A."),
        ("Edema.\nImpression:\n1. A.\n2. Plan: CT.\n3. B.", "Edema.", "1. A.\n2. Plan: CT.\n3. B."),
        ("Technique: AP.\nPneumothorax.\nComment: Tube advised.", "Pneumothorax.\nTube advised.", ""),
        ("History: Fall.\nPneumothorax.\nResults: Phoned.", "Pneumothorax.\nPhoned.", ""),
        ("History: Fall.\nPneumothorax.\nAddendum: Heart normal.", "Pneumothorax.\nAddendum: Heart normal.", ""),
        ("Findings: Edema.\nTechnique: AP.\nMass.\nFindings: Free air.", "Edema.\nMass.\nFree air.", ""),
        ("Large pneumothorax. Result: collapse.", "Large pneumothorax.\ncollapse.", ""),
        ("Comment: Edema.\nAddendum:\nFindings: Mass.", "Edema.\nAddendum: Mass.", ""),
        ("Findings/Impression: Edema.", "Edema.", ""),
        ("FINDINGS AND IMPRESSION\nEdema.", "Edema.", ""),
        ("Findings: CTR: 0.62. Impression: Large heart.", "CTR: 0.62.", "Large heart."),
        ("Findings: Nodules: 2. Impression: Nodules.", "Nodules: 2.", "Nodules."),
        ("Lungs clear IMPRESSION: Normal", "Lungs clear", "Normal"),
        ("Findings:\nImpression: Edema.", "", "Edema."),
        ("Impression:\n1. Edema.\n\n2. Small right effusion.", "", "1. Edema.\n\n2. Small right effusion."),
        ("Impression: Edema.\nLungs: Edema.\nHeart: Large.", "Lungs: Edema.\nHeart: Large.", "Edema."),
        (
            "Edema.\nImpression: Failure.\nSigned by A\nADDENDUM (5/7/24 10:15): Mass.",
            "Edema.\nAddendum: Mass.",
            "Failure.",
        ),
        (
            "Edema.\nImpression: Failure.\nSigned by A\nThere is also a mass.",
            "Edema.\nThere is also a mass.",
            "Failure.",
        ),
        ("** ADDENDUM #1 **\nMass.\nORIGINAL REPORT\nHistory: Cough\nFindings: Edema.", "Edema.\nAddendum: Mass.", ""),
        ("Double bubble\nAddendum: Lungs clear.", "Double bubble\nAddendum: Lungs clear.", ""),
        (
            "Comparison: None.\nEdema.\nImpression: A.\nAddendum:\nFindings: Mass.\nImpression: B.",
            "Edema.\nAddendum: Mass.",
            "A.\nB.",
        ),
        (
            "Chest: Edema.\nImpression: A.\nAbdomen: Free air.\nImpression: B.",
            "Chest: Edema.\nAbdomen: Free air.",
            "A.\nB.",
        ),
    ],
)
def test_split_sections_retains_findings_in_irregular_layouts(text, findings, impression):
    assert split_sections(text) == ReportSections(findings, impression)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Lungs: Clear.\nPneumothorax: None\n\nOther Findings: Old fracture.",
        "The goitre leaves an impression on the trachea.",
        "Impression on the trachea from a goitre.",
        "There is an extrinsic\nimpression\non the trachea.",
        "The trachea shows an impression: likely a goitre.",
        "Edema. Tracheal Impression: None. Small effusion.",
        "Trachea: impression",
        "A pneumothorax on the left, Correction: on the right.",
        "In comparison with the prior study there is a new effusion.",
        "Comparison with the prior study shows a new effusion.",
        "Findings suggest edema.",
        "FINDINGS SUGGEST EDEMA.",
        "Opacity. Correlate with the clinical\nhistory.\nSmall effusion.",
        "The nodule that was\nreported by the ward is larger.",
        "Nodule. Recommendation: CT for the 8 mm nodule.",
        "PA and lateral chest.\nKein Erguss.",
        "Opacity - history of aspiration - at 10:15.",
    ],
)
def test_split_sections_returns_all_text_as_findings_without_heading(text):
    assert split_sections(text) == ReportSections(text, "")
    assert split_sections(f"Findings: {text}\nImpression: {IMPRESSION_TEXT}") == ReportSections(text, IMPRESSION_TEXT)


def test_split_sections_normalises_invisible_characters():
    sections = split_sections("Find\u200bings:\xa0No\xa0pneumo\xadthorax, Ro\u0308ntgen.\0")
    assert sections.findings == "No pneumothorax, Röntgen."


TEXT_FRAGMENTS = [
    *("Findings", "IMPRESSION", "impression", "History", "Comparison", "Summary", "Recommendation", "Addendum", "MRN"),
    *("Signed by", "Ada Phantom, MD", "Lungs", "Other", "effusion", "There is", "cough", "None", "on", "Chest", "1."),
    *(": ", ":", ". ", ".", " ", " ", " ", "\n", "\n", "\r\n", "\n\n", " - ", "**", "---", "\ufeff", "?"),
]


@pytest.mark.slow
@settings(max_examples=500)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=25).map("".join))
def test_split_sections_is_idempotent_on_findings(text):
    findings = split_sections(text).findings
    assert split_sections(findings) == ReportSections(findings, "")


LONG_TEXT_CHARACTERS = 40_000
MAX_LONG_TEXT_CPU_S = 4


@pytest.mark.slow
@pytest.mark.parametrize("unit", [" ", "\n", "*", "a:", "a - ", "Addendum ", "History: a. ", "cough. ", "and\n", "a."])
@pytest.mark.parametrize("heading", ["History: ", "Impression: "])
def test_split_sections_avoids_quadratic_time_on_long_text(heading, unit):
    text = f"{heading}{unit * (LONG_TEXT_CHARACTERS // len(unit))}\nAddendum: Mass."

    start_s = time.thread_time()
    sections = split_sections(text)
    cpu_s = time.thread_time() - start_s

    assert sections.findings.endswith("Mass.")
    assert cpu_s < MAX_LONG_TEXT_CPU_S


@pytest.mark.slow
def test_split_sections_preserves_open_i_findings():
    rows = [json.loads(line) for line in require_shared_path("data/reports/train.jsonl").read_text().splitlines()]
    for findings, impression in {(row["findings"], row["impression"]) for row in rows if "<BR>" not in row["findings"]}:
        assert split_sections(findings) == ReportSections(findings, "")
        sections = split_sections(f"History: Cough.\nFindings: {findings} Impression: {impression}")
        assert sections.findings == findings.removeprefix("Chest  Comparison: ")


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("Thank you for referring this patient. {} Lungs are clear.", "The liver is transverse."),
        ("Reported by a radiographer. {} Lungs otherwise clear.", "Query small left pneumothorax."),
        ("Technique: PA. {} Lungs otherwise clear.", "Query left apical nodule."),
        ("Technique: {}\nFindings: Lungs are clear.", "nondiagnostic, repeat required"),
        ("Comparison: {}\nFindings: Lungs otherwise clear.", "The left effusion is larger."),
        ("Lungs are clear. Thank you for the referral. {}", "Urgent CT is advised."),
        ("Age: 3 days. {} Lungs are clear.", "Scaphoid abdomen."),
        ("Lungs are clear. Thank you for the old films; {}", "the colon is newly dilated."),
    ],
)
def test_finding_after_signature_phrase_or_field_is_retained(text, finding):
    assert finding in split_sections(text.format(finding)).findings
