"""Tests of the labeller, and of the faithfulness metrics that are computed from its labels."""

import json
import re
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd_models.evaluation.drafter import mesh
from cxrd_models.evaluation.drafter.faithfulness import (
    check_mesh_retention,
    check_retention,
    list_contradictions,
    list_inventions,
)
from cxrd_models.labelling.mentions import label_text
from tests.support.requirements import require_shared_path

FINDINGS = (
    "Small left pleural effusion and large right pneumothorax. There is an opacity at the left base. This may be "
    "atelectasis. A 1.2 cm nodule lies in the right upper lobe. No edema or consolidation. The heart is not enlarged."
)


@pytest.mark.parametrize(
    ("text", "statuses"),
    [
        ("No consolidation, large effusion, or pneumothorax.", "absent absent absent"),
        ("No pneumothorax, small left effusion.", "absent present"),
        ("No pneumothorax but there is edema.", "absent present"),
        ("No change in the left effusion.", "present"),
        ("The pneumothorax has resolved. Cardiomegaly.", "absent present"),
        ("Pneumothorax is not seen and edema persists.", "absent present"),
        ("A nodule, not seen on the prior film.", "present"),
        ("Pneumonia cannot be excluded.", "uncertain"),
        ("Opacity, likely atelectasis.", "present uncertain"),
        ("No opacity to suggest pneumonia.", "absent absent"),
        ("The heart is mildly enlarged.", "present"),
        ("The heart is not enlarged.", "absent"),
        ("Pneumothorax: none.", "absent"),
        ("No mass effect.", ""),
    ],
)
def test_label_text_limits_negation_and_uncertainty_to_clause(text, statuses):
    assert sorted(mention.status for mention in label_text(text).mentions) == sorted(statuses.split())


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("Left effusion, small. Right pneumothorax. No acute fracture.", []),
        ("Possible left basilar atelectasis.", []),
        ("12 mm right nodule.", []),
        ("Pulmonary edema.", ["edema"]),
        ("Possible pneumonia.", ["pneumonia"]),
        ("Cardiomegaly.", ["cardiomegaly"]),
        ("Pericardial effusion.", ["pericardial effusion"]),
        ("Left basilar consolidation.", ["consolidation"]),
        ("Right effusion.", ["side of pleural effusion: right"]),
        ("Bilateral effusions.", ["side of pleural effusion: right"]),
        ("Large left effusion.", ["size of pleural effusion: large"]),
        ("1.2 mm nodule.", ["size of nodule: 1.2 mm"]),
        ("Something of 4 cm.", ["size: 40 mm"]),
    ],
)
def test_list_inventions_names_unsupported_finding_side_or_size(draft, expected):
    assert list_inventions(label_text(draft), label_text(FINDINGS)) == expected


def test_list_inventions_matches_size_to_side():
    findings = label_text("Small left effusion. Large right effusion. Opacities, right greater than left.")
    assert list_inventions(label_text("Large left effusion. Opacities, left greater than right."), findings) == [
        "size of pleural effusion: large",
        "side of opacity: more on the left",
    ]


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("No effusion.", ["denies pleural effusion"]),
        ("No atelectasis.", ["denies atelectasis"]),
        ("Atelectasis.", ["certain of atelectasis"]),
        ("No right effusion. No large effusion. No edema. No fracture.", []),
    ],
)
def test_list_contradictions_names_false_negation_and_false_certainty(draft, expected):
    assert list_contradictions(label_text(draft), label_text(FINDINGS)) == expected


@pytest.mark.parametrize(
    ("draft", "expected_omissions"),
    [
        ("Normal.", ["pneumothorax", "effusion", "consolidation or opacity", "mass or nodule"]),
        ("Effusion. Possible atelectasis. Nodule. No pneumothorax.", ["pneumothorax"]),
        ("Effusion. Pneumonia. Nodule. Pneumothorax.", ["consolidation or opacity"]),
    ],
)
def test_check_retention_accepts_finding_or_stated_cause(draft, expected_omissions):
    retention = check_retention(label_text(draft), label_text(FINDINGS))
    assert [name for name, is_retained in retention.items() if not is_retained] == expected_omissions


def test_check_retention_requires_misplaced_device_but_not_uncertain_finding():
    findings = label_text("The tube ends in the right main bronchus. Possible edema.")
    assert check_retention(label_text(""), findings) == {"misplaced device": False}


@pytest.mark.parametrize(
    "cell", ['["Fractures, Bone/ribs/left", "Cardiomegaly"]', "Fractures, Bone/ribs/left; Cardiomegaly"]
)
def test_check_mesh_retention_requires_coded_findings(cell):
    mesh_findings = mesh.map_terms_to_findings(mesh.parse_terms(cell))

    retention = check_mesh_retention(label_text("Enlarged heart."), mesh_findings)

    assert mesh_findings == {"fracture": {"left"}, "cardiomegaly": set()}
    assert retention == {"cardiomegaly": True, "fracture": False}


WORDS = "no|not|left|right|small|3|cm|effusion|heart|enlarged|is|seen|may|opacity|and|or|but|this|,|.|:|_|\n"


@given(st.lists(st.sampled_from(WORDS.split("|")), max_size=30).map(" ".join) | st.text())
def test_any_text_is_faithful_to_itself(text):
    labelled = label_text(text)
    assert list_inventions(labelled, labelled) == []
    assert list_contradictions(labelled, labelled) == []
    assert all(check_retention(labelled, labelled).values())


class CodedReport(NamedTuple):
    findings: str
    impression: str
    mesh_findings: dict[str, set[str]]


@pytest.fixture(scope="module")
def open_i_reports():
    rows = map(json.loads, require_shared_path("data/reports/train.jsonl").read_text().splitlines())
    return [
        CodedReport(
            row["findings"], row["impression"], mesh.map_terms_to_findings(mesh.parse_terms(";".join(row["mesh"])))
        )
        for row in rows
    ]


@pytest.mark.slow
def test_labeller_agrees_with_open_i_mesh_terms(open_i_reports):
    mesh_findings = [report.mesh_findings for report in open_i_reports]
    labels = [label_text(f"{report.findings}\n{report.impression}") for report in open_i_reports]

    agreement = mesh.measure_agreement(list(zip(mesh_findings, labels, strict=True)))
    mismatched_agreement = mesh.measure_agreement(list(zip(mesh_findings, reversed(labels), strict=True)))

    assert agreement["micro"]["precision"] > 0.85
    assert agreement["micro"]["recall"] > 0.96
    assert agreement["sides"]["share"] > 0.97
    assert mismatched_agreement["micro"]["f1"] < 0.2


def swap_sides(text):
    return re.sub("(?i)left|right", lambda match: "right" if match[0].lower() == "left" else "left", text)


@pytest.mark.slow
def test_metrics_detect_errors_injected_into_open_i_findings(open_i_reports):
    detected_additions, detected_swaps, detected_omissions = [], [], []
    for text, _, mesh_findings in open_i_reports:
        findings = label_text(text)
        if "pleural effusion" not in mesh_findings:
            detected_additions.append(bool(list_inventions(label_text(f"{text}\nSmall effusion."), findings)))
        for finding, stem in (("opacity", "opacit"), ("pleural effusion", "effusion"), ("fracture", "fracture")):
            is_unilateral = len(mesh_findings.get(finding, ())) == 1
            if is_unilateral and re.search(rf"(?i)(left|right) [\w ]*{stem}", text):
                detected_swaps.append(bool(list_inventions(label_text(swap_sides(text)), findings)))
                detected_omissions.append(not all(check_retention(label_text("No acute disease."), findings).values()))

    for detections, min_rate in ((detected_additions, 0.99), (detected_swaps, 0.95), (detected_omissions, 0.9)):
        assert len(detections) > 50
        assert sum(detections) / len(detections) > min_rate
