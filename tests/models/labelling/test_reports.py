"""Tests of the labels of whole reports. The reports in this file are model-written."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd_models.labelling import MinedLabel, find_critical_findings, label_report
from cxrd_models.results import PRIMARY_FINDING
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.support.open_i import MESH_PATTERNS, count_outcomes, read_coded_reports


def summarise_labels(text):
    """Return the four main findings that are not negative: "pneumonia? effusion" has one uncertain, one positive."""
    labels = label_report(text)
    suffixes = {"positive": "", "uncertain": "?"}
    return " ".join(
        finding.split()[-1].lower() + suffixes[labels[finding].status]
        for finding in MESH_PATTERNS
        if labels[finding].status != "negative"
    )


def check_cases(table):
    """Return the lines of `table`, each "TEXT => EXPECTED", that get other labels. In TEXT, ¶ is a line break."""
    cases = [line.strip().split(" =>") for line in table.strip().splitlines()]
    results = [(text, expected.strip(), summarise_labels(text.replace("¶", "\n"))) for text, expected in cases]
    return [f"{text} => {actual}" for text, expected, actual in results if actual != expected]


def test_previous_field_and_dated_history_are_not_current_findings():
    assert not check_cases("""
        Previous: right lower lobe pneumonia. Current: lungs are clear. =>
        Previous: right lower lobe pneumonia / Current: lungs clear =>
        FINDINGS:¶Previous: right effusion. Left lower lobe pneumonia.¶Current: Left pneumothorax. => pneumothorax
        Prior study: Left effusion.¶Current study: Right lower lobe pneumonia. => pneumonia
        FINDINGS:¶Previous: pneumonia¶Current: unchanged => pneumonia
        Previous: left effusion. Today: slightly larger. => effusion
        In 2018 she developed a right lower lobe pneumonia. The lungs are clear. =>
        In March 2018, pneumonia was diagnosed. The lungs are clear. =>
        The patient had pneumonia in 2018. The lungs are clear. =>
        Pneumonia two years ago. Lungs are clear. =>
        Scarring from previous pneumonia. Lungs otherwise clear. =>
        In 2018 the lungs were clear, but now there is pneumonia. => pneumonia
        Right lower lobe pneumonia, new since 2018. => pneumonia
        Effusion is larger than two months ago. => effusion
        Prior right lower lobe pneumonia persists. => pneumonia
    """)


def test_negation_covers_list_and_stops_at_next_statement():
    assert not check_cases("""
        No focal consolidation, large pleural effusion, or pneumothorax. =>
        Consolidation, effusion and pneumothorax are not seen. =>
        Neither effusion nor pneumothorax is present. =>
        I don't see a pneumothorax or any effusion. =>
        Lungs are free of consolidation, effusion or pneumothorax. =>
        No pneumothorax, new consolidation, or effusion. =>
        The heart is not enlarged and the lungs show no pneumonia. =>
        Nil consolidation. Negative for PTX. =>
        Atelectasis rather than pneumonia. =>
        No findings that might suggest pneumonia. =>
        No pneumothorax and the heart is enlarged. => cardiomegaly
        No pneumothorax, heart is mildly enlarged. => cardiomegaly
        No pneumothorax, cardiomegaly is stable. => cardiomegaly
        Heart not enlarged, consolidation in the right lower zone. => pneumonia
        No pneumothorax with a small left effusion. => effusion
        No right effusion; moderate left effusion. => effusion
        Large effusion and the left heart border is not seen. => effusion
        Opacity without effusion, consistent with pneumonia. => pneumonia
        Opacity without volume loss may represent pneumonia. => pneumonia?
        Following removal of the chest tube there is a small pneumothorax. => pneumothorax
        Small pneumothorax after the drain was removed. => pneumothorax
        Right pneumothorax without tension or effusion. => pneumothorax
        Apart from cardiomegaly, no abnormality. => cardiomegaly
        No abnormality other than a small effusion. => effusion
        Pericardial effusion. Heart size normal and enlarged pulmonary arteries. =>
    """)


def test_resolved_finding_is_negative_and_unchanged_finding_is_positive():
    assert not check_cases("""
        Interval resolution of the right lower lobe pneumonia. =>
        The previously seen effusion and pneumothorax have both resolved. =>
        The consolidation, seen in May, has completely cleared. =>
        The effusion which was seen before is no longer visible. =>
        There was a pneumothorax yesterday. It has now resolved. =>
        The film of 3 May showed pneumonia and bilateral effusions. Today the lungs are clear. =>
        Effusion persists and the pneumothorax has resolved. => effusion
        Resolved pneumonia with residual small effusion. => effusion
        Resolution of the pneumothorax and new left effusion. => effusion
        Lungs clear. No significant change in the left effusion or cardiomegaly. => effusion cardiomegaly
        The pneumothorax is no larger. The effusion has not resolved. => effusion pneumothorax
        The effusion is nearly gone. => effusion
        Near-complete resolution of the consolidation. => pneumonia
        Previously seen pneumothorax is unchanged. => pneumothorax
        A small effusion that was not apparent on the first image. => effusion
        New effusion, not seen previously. => effusion
        Right upper lobe pneumonia; follow up to ensure resolution. => pneumonia
    """)


def test_hedged_or_alternative_finding_is_uncertain():
    assert not check_cases("""
        Left basal opacity; pneumonia cannot be excluded. => pneumonia?
        Basal opacity, can't rule out pneumonia. => pneumonia?
        Opacity at the left base, ?pneumonia. => pneumonia?
        Basal atelectasis or pneumonia. => pneumonia?
        Left lower lobe collapse/consolidation. => pneumonia?
        Atelectasis vs. pneumonia. Small effusion. => pneumonia? effusion
        Possible pneumonia with left effusion. => pneumonia? effusion
        Small effusion, and pneumonia is not excluded. => pneumonia? effusion
        Right lower lobe infiltrate. => pneumonia?
        Airspace disease, likely atelectasis. => pneumonia?
        Airspace opacities consistent with pulmonary edema. =>
        Consolidation, likely pneumonia. => pneumonia
        Opacity consistent with pneumonia. => pneumonia
        Borderline cardiomegaly. => cardiomegaly?
        Heart size is at the upper limit of normal. =>
        Heart size is upper limits of normal or mildly enlarged. => cardiomegaly?
        Heart size cannot be assessed on this projection. Lungs clear. => cardiomegaly?
    """)


def test_history_request_and_advice_give_no_label():
    assert not check_cases("""
        INDICATION: Rule out pneumonia.¶FINDINGS: Clear lungs.¶IMPRESSION: Normal. =>
        Clinical history: pneumothorax, known effusion¶Comparison: CT with pneumonia¶Findings: Clear lungs. =>
        HISTORY: Pneumonia. FINDINGS: The lungs are clear. IMPRESSION: No acute disease. =>
        Clinical details: ?pneumonia ?effusion¶Report: The lungs are clear. =>
        Cough and fever, query pneumonia. The lungs are clear. =>
        72-year-old male with pneumonia. Lungs are clear. =>
        Lungs are clear in this patient with a history of pneumothorax. =>
        Clear lungs. If there is concern for pneumonia, repeat the film. =>
        Clear lungs. A normal radiograph does not exclude early pneumonia. =>
        Findings: Clear lungs.¶Impression: Normal.¶Recommendation: CT if pneumonia is suspected. =>
        Indication: effusion?¶Findings: Right basal opacity.¶Impression: Pneumonia. => pneumonia
        Known left effusion, larger than before. => effusion
    """)


def test_forms_and_line_layouts_are_read_like_prose():
    assert not check_cases("""
        Pneumothorax: None.¶Effusion: No¶Consolidation - absent¶Heart: Enlarged => cardiomegaly
        Pneumothorax: no, effusion: yes => effusion
        Pneumothorax? No. Effusion? Yes. => effusion
        Pleural effusion:¶None.¶Pneumothorax:¶Small, left. => pneumothorax
        Effusion/pneumothorax: small left effusion. => effusion
        Pleural effusion or pneumothorax: none seen. =>
        Pneumothorax: There is no pneumothorax. =>
        Lungs: clear¶Pneumothorax: =>
        ☐ Effusion¶☒ Pneumothorax¶☐ Enlarged heart => pneumothorax
        Heart size: ( ) normal (X) enlarged¶Pleura: (X) normal ( ) effusion => cardiomegaly
        Effusion: yes [ ] no [x]¶Pneumothorax: yes [x] no [ ] => pneumothorax
        <table><tr><td>Effusion</td><td>No</td></tr><tr><td>Pneumonia</td><td>Yes</td></tr></table> => pneumonia
        THE LUNGS ARE WELL EXPANDED AND SHOW NO DEFINITE¶CONSOLIDATION OR EFFUSION. =>
        There is no focal¶consolidation or pleural¶effusion. =>
        Negative for:¶- pleural effusion¶- pneumothorax¶Heart: enlarged => cardiomegaly
        Pleura: Negative for effusion. Lungs: clear of consolidation. =>
        Lungs: left consolidation Heart: normal => pneumonia
        Pneumothorax right: 0¶Effusion left: 2 => effusion
        Consolidation present? N¶Effusion present? Y => effusion
        Effusion  R [ ]  L [x]¶Pneumothorax  yes [ ]  no [x]¶[-] Pneumonia¶[+] Cardiomegaly => effusion cardiomegaly
        Small effusion. Pneumothorax (-). Heart: enlarged. Other: [ ] => effusion cardiomegaly
        no pneumothorax period effusion on the left period there is know consolidation => effusion
        Not seen: pneumothorax, hemothorax =>
        Consolidation | Present, lower lobe | Absent¶Effusion | Absent | Present¶Pneumothorax: - => pneumonia effusion
        NO PNEUMOTHORAX NO EFFUSION RIGHT MIDDLE LOBE PNEUMONIA => pneumonia
        no pneumothorax¶effusion on the left => effusion
        1. No pneumothorax¶2. Effusion¶- **Cardiomegaly** => effusion cardiomegaly
    """)


def test_addendum_replaces_only_what_it_covers():
    original = "FINDINGS: Small left pneumothorax. No effusion.¶IMPRESSION: Left pneumothorax."
    assert not check_cases(f"""
        {original}¶ADDENDUM: There is no pneumothorax. =>
        {original}¶Addendum 10:40 by Dr. Ames: The left pneumothorax described above is a skin fold. =>
        ADDENDUM: No pneumothorax.¶{original} =>
        {original}¶ADDENDUM:¶IMPRESSION: No pneumothorax. Small effusion. => effusion
        {original}¶ADDENDUM: Disregard the above report. The lungs are clear. =>
        {original}¶ADDENDUM: No right pneumothorax. => pneumothorax
        {original}¶ADDENDUM: No tension pneumothorax. => pneumothorax
        {original}¶ADDENDUM: Discussed with the ward. => pneumothorax
        {original}¶ADDENDUM: "No effusion" should read "Small effusion". => effusion pneumothorax
        {original}¶ADDENDUM: No pneumothorax.¶ADDENDUM: CT confirms a pneumothorax. => pneumothorax
        Large pneumothorax.¶URGENT ADDENDUM: There is no pneumothorax. =>
        Cardiomegaly.¶AMENDED REPORT: That text belongs to another patient. Small effusion. => effusion
        No effusion.¶Erratum: "no effusion" was an error for "new effusion". => effusion
        Right basal consolidation.¶Addendum: This is a breast shadow, not pneumonia. =>
        Small left pneumothorax, scratch that, no pneumothorax. =>
    """)


def test_impression_that_denies_findings_section_lowers_label():
    assert not check_cases("""
        Findings: Small effusion.¶Impression: No effusion. => effusion?
        Findings: Opacity, possibly pneumonia.¶Impression: No pneumonia. =>
        Findings: Small effusion.¶Impression: No large effusion. => effusion
        Findings: Interstitial pneumonia.¶Impression: No consolidation. => pneumonia
    """)


def test_label_report_returns_all_findings_with_evidence():
    labels = label_report("FINDINGS: No effusion. Dense opacity\nat the base.\nIMPRESSION: 1. Lingular pneumonia.")

    assert list(labels) == [PRIMARY_FINDING, *SECONDARY_FINDINGS]
    assert labels["Pneumonia"] == MinedLabel("positive", "Lingular pneumonia.")
    assert labels["Pleural Effusion"] == MinedLabel("negative", "No effusion.")
    assert labels["Pneumothorax"] == MinedLabel("negative", "")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Report to follow.",
        "Rule out pneumonia.",
        "HISTORY: Pneumonia.",
        "Examination cancelled. See separate report.",
        "Kein Pneumothorax. Herz normal groß.",
        "Pas de pneumothorax.",
    ],
)
def test_text_that_describes_no_film_in_english_gets_no_labels(text):
    assert label_report(text) == {}


def test_report_that_only_says_unchanged_is_not_negative():
    labels = label_report("The tube was advanced. No pneumothorax. Otherwise no change.")

    assert labels["Pneumonia"] == MinedLabel("uncertain", "Otherwise no change.")
    assert labels["Pneumothorax"].status == "negative"
    assert label_report("No change. The lungs are clear.")["Pneumonia"].status == "negative"


def test_find_critical_findings_omits_denied_and_routine_findings():
    text = "Large right pneumothorax. Possible free air. No pneumomediastinum. Cardiomegaly. Otherwise no change."

    assert find_critical_findings(text) == {
        "Pneumothorax": MinedLabel("positive", "Large right pneumothorax."),
        "Free air": MinedLabel("uncertain", "Possible free air."),
    }


FRAGMENTS = (
    "no|effusion|heart|enlarged|is|not seen|or|/|:|?|.|,|[x]|[ ]|\n|Addendum:|Impression:|correction|İ|pneumonia"
)


@given(st.lists(st.sampled_from(FRAGMENTS.split("|")), max_size=20).map(" ".join) | st.text())
def test_label_report_accepts_any_text(text):
    assert len(label_report(text)) in (0, 1 + len(SECONDARY_FINDINGS))


@pytest.mark.slow
def test_import_loads_no_model_runtime_or_drafter():
    script = "import sys, cxrd_models.labelling; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"onnxruntime", "sklearn", "cxrd_models.drafting"} & set(modules)


@pytest.mark.slow
def test_labels_agree_with_open_i_mesh_terms():
    reports = read_coded_reports("train")
    labels = [label_report(report.text) for report in reports]
    for finding in MESH_PATTERNS:
        coded, uncoded = count_outcomes(reports, labels, finding)
        assert coded["negative"] <= 0.05 * coded.total(), finding
        assert uncoded["positive"] <= 0.01 * uncoded.total(), finding
        assert uncoded["uncertain"] <= 0.05 * uncoded.total(), finding
