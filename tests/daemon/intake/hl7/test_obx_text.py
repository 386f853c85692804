"""Extraction of findings from OBX segments."""

import pytest

from tests.daemon.intake.hl7.parsing import parse_content
from tests.support.hl7 import FINDINGS, build_obx, build_oru_message

NEGATIVE_FINDING = "No pleural effusion."
IMPRESSION = "Left pneumothorax."
BOTH_FINDINGS = f"{FINDINGS}\n{NEGATIVE_FINDING}"
BOTH_AS_REPETITIONS = f"{FINDINGS}~{NEGATIVE_FINDING}"

# Each layout holds BOTH_FINDINGS, among text that is not findings.
LAYOUTS = {
    "one OBX per line": [build_obx(), build_obx(NEGATIVE_FINDING)],
    "repetitions": [build_obx(BOTH_AS_REPETITIONS, f2="ST")],
    "formatted text": [
        build_obx(
            rf"\H\FINDINGS:\N\\.br\\.in+4\{FINDINGS}\.br\{NEGATIVE_FINDING}\.sp 2\IMPRESSION:\.br\{IMPRESSION}", f2="FT"
        )
    ],
    "hexadecimal line breaks": [build_obx(rf"{FINDINGS}\X0D\\X0A\{NEGATIVE_FINDING}\X0D0A\IMPRESSION: {IMPRESSION}")],
    "doubly escaped line breaks": [
        build_obx(rf"{FINDINGS}\E\.br\E\{NEGATIVE_FINDING}\E\.br\E\IMPRESSION\E\.br\E\{IMPRESSION}")
    ],
    "unescaped line breaks": [build_obx(f"{FINDINGS}\r\n{NEGATIVE_FINDING}\nIMPRESSION: {IMPRESSION}")],
    "ADD segment": [build_obx(f"{FINDINGS}~No pleu", f11="").rstrip("|"), "ADD|ral effusion."],
    "headings in text": [
        build_obx(line)
        for line in ("HISTORY: Pneumonia?", "", "FINDINGS:", FINDINGS, NEGATIVE_FINDING, "", "IMPRESSION", IMPRESSION)
    ],
    "suffixes": [
        build_obx(IMPRESSION, "&IMP"),
        build_obx(FINDINGS, "&GDT"),
        build_obx(NEGATIVE_FINDING, "71046&GDT^XR"),
        build_obx("CT for nodule.", "&REC"),
    ],
    "suffixes in label text": [
        build_obx(BOTH_AS_REPETITIONS, "71046^CHEST&BODY"),
        build_obx(IMPRESSION, "71046^CHEST&IMP"),
        build_obx("Mass.", "&TCM"),
    ],
    "LOINC codes": [
        build_obx(BOTH_AS_REPETITIONS, "59776-5^^LN"),
        build_obx(IMPRESSION, "19005-8^^LN"),
        build_obx("Mass.", "11329-0^^LN"),
    ],
    "headings as labels": [
        build_obx("Rib view", "P^PROCEDURE"),
        build_obx(IMPRESSION, "I^IMPRESSION"),
        build_obx(BOTH_AS_REPETITIONS, "R^REPORT"),
    ],
    "only first lines labelled": [
        build_obx(FINDINGS, "&GDT"),
        build_obx(NEGATIVE_FINDING, ""),
        build_obx("Pneumonia.", "&IMP"),
        build_obx(IMPRESSION, ""),
    ],
    "suffix overrides code": [
        build_obx("Mass.", "TEXT^History"),
        build_obx(FINDINGS, "TEXT^Findings"),
        build_obx(NEGATIVE_FINDING, "EXAM&GDT"),
    ],
    "numbered lines": [
        build_obx(FINDINGS, "1^Line 1"),
        build_obx(NEGATIVE_FINDING, "2^Line 2"),
        build_obx(IMPRESSION, "RADIMP"),
    ],
    "sub-ID, note and number": [
        build_obx(),
        build_obx(NEGATIVE_FINDING),
        build_obx(IMPRESSION, f4="IMP"),
        "NTE|1||Mass.",
        build_obx("9", "DOSE", f2="NM", f18="ROOM1"),
    ],
    "unrecognised label": [
        build_obx(FINDINGS, "&GDT"),
        build_obx("Old mass.", "X1^Porter's remark"),
        build_obx(NEGATIVE_FINDING, "&GDT"),
    ],
    "deleted, attachment and specimen": [
        build_obx(),
        build_obx("Mass.", f11="D"),
        build_obx(NEGATIVE_FINDING),
        build_obx("^AP^PDF^Base64^AAAA", f2="ED"),
        "SPM|1",
        build_obx("Mass."),
    ],
}


def parse_segments(*segments):
    return parse_content(build_oru_message(*segments))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_findings_are_extracted_from_each_layout(layout):
    assert parse_segments(*LAYOUTS[layout]).findings == BOTH_FINDINGS


@pytest.mark.parametrize("text", [IMPRESSION, f"Pneumonia.~~{FINDINGS} {NEGATIVE_FINDING}", f"Findings: {IMPRESSION}"])
def test_impression_segment_gives_no_findings(text):
    assert parse_segments(build_obx(text, "&IMP")).findings == ""


@pytest.mark.parametrize("body_label", ["&GDT", "71046^XR CHEST"])
def test_critical_result_text_is_a_finding_but_flag_is_not(body_label):
    alert, flag = build_obx(FINDINGS, "CR^Critical Results"), build_obx("Y", "CF^Critical finding flag")
    body, impression = build_obx(NEGATIVE_FINDING, body_label), build_obx(IMPRESSION, "&IMP")
    assert parse_segments(alert, body, flag).findings == BOTH_FINDINGS
    assert parse_segments(body, impression, alert).findings == f"{NEGATIVE_FINDING}\n{FINDINGS}"


def test_named_field_is_prefixed_with_label():
    content = parse_segments(
        build_obx("Clear.", "L^Lungs"), build_obx("None.", "P^Pneumothorax"), build_obx("effusion", "N^Negative for")
    )
    assert content.findings == "Lungs: Clear.\nPneumothorax: None.\nNegative for: effusion"


@pytest.mark.parametrize("obx", [build_obx(NEGATIVE_FINDING, "&ADT"), build_obx(f"ADDENDUM: {NEGATIVE_FINDING}")])
def test_addendum_is_recognised_by_suffix_or_heading(obx):
    content = parse_segments(obx)
    assert content.findings == f"Addendum: {NEGATIVE_FINDING}"
    assert content.is_addendum


def test_report_with_findings_and_addendum_is_not_an_addendum():
    assert not parse_segments(build_obx(FINDINGS, "&GDT"), build_obx(NEGATIVE_FINDING, "&ADT")).is_addendum


def test_delimiters_in_text_are_kept_whether_escaped_or_not():
    content = parse_segments(build_obx(r"Ribs 4\5 & 6^7 are intact\F\\S\\T\\E\\Zbold\ at 30\XC2\\XB0\."))
    assert content.findings == "Ribs 4\\5 & 6^7 are intact|^&\\ at 30°."


@pytest.mark.parametrize(
    "lines",
    [
        (r"{\E\rtf1 No \E\b effu", r"sion.\E\par IMPRESSION: Normal.}"),
        ("<p>No <b>effusion</b>.</p>", "<p>IMPRESSION: Normal.</p>"),
    ],
)
def test_rtf_and_html_are_converted_across_segments(lines):
    assert parse_segments(*map(build_obx, lines)).findings == "No effusion."


@pytest.mark.parametrize(
    ("text", "expected_reason"),
    [
        (r"Findings: {\E\rtf1 No \E\b effusion}", "RTF"),
        ("Effusion: yes|no", "escape the field separator"),
        (r"\C2842\No effusion.", "character set"),
        pytest.param("No effusion. " * 16000, "200,000 characters", id="long"),
    ],
)
def test_text_that_would_be_misread_is_rejected(text, expected_reason):
    assert expected_reason in parse_segments(build_obx(text)).reason
