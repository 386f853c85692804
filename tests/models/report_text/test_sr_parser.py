import json
import re
import subprocess
import sys

import pytest
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file

from cxrd.reports import SR_KINDS
from cxrd_models.errors import FilmFailedError
from cxrd_models.films import read_header
from cxrd_models.report_text import is_sr, read_sr
from tests.daemon.reports.cases import build_report_dataset
from tests.support import validators
from tests.support.dictations import (
    make_code_sequence,
    make_container,
    make_content_item,
    make_dataset,
    make_observer_context,
    make_text_item,
    make_text_sr,
)
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_program

FINDINGS_TEXT = "Effusion ≥ 2 cm.\nThe heart is enlarged."
IMPRESSION_TEXT = "Right effusion."
OBSERVATION_CONTEXT = "HAS OBS CONTEXT"


def parse_content(*content, **attributes):
    parsed = read_sr(make_text_sr("", ContentSequence=list(content), **attributes))
    return parsed.findings, parsed.impression


def summarise_sr(report):
    """Return the findings, the impression, whether it is final, and whether a device wrote it."""
    parsed = read_sr(report)
    return parsed.findings, parsed.impression, parsed.is_final, parsed.is_device_authored


def make_code_item(name, meaning, relationship="CONTAINS", **attributes):
    return make_content_item(
        "CODE", name, relationship, ConceptCodeSequence=make_code_sequence("2", "99PHANTOM", meaning), **attributes
    )


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("final", [False, True])
def test_read_sr_parses_conformant_file(tmp_path, syntax, final):
    report = make_text_sr(FINDINGS_TEXT.replace("\n", "\r\n"), impression=IMPRESSION_TEXT, final=final)
    report.file_meta.TransferSyntaxUID = syntax
    path = save_dataset(report, tmp_path / "report")
    assert validators.run_dciodvfy(path) + validators.run_dsrdump(path) == []
    header = read_header(path)
    assert is_sr(header)
    assert summarise_sr(header) == (FINDINGS_TEXT, IMPRESSION_TEXT, final, False)


def test_is_sr_depends_only_on_sop_class():
    assert not is_sr(make_chest_film(Modality="SR"))
    assert not is_sr(make_text_sr(FINDINGS_TEXT, SOPClassUID=uid.KeyObjectSelectionDocumentStorage))
    assert not is_sr(make_dataset())
    assert is_sr(make_text_sr(FINDINGS_TEXT, SOPClassUID=None))


@pytest.mark.parametrize(
    "content",
    [
        [
            make_container(("11329-0", "LN", "Anamnese"), make_text_item("Text", "Pneumonia. There is a mass.")),
            make_container(
                ("18834-2", "LN", "Vorbefund"), make_text_item("Finding", "Findings: Mass. Impression: Cancer.")
            ),
            make_container(("55111-9", "LN", "Technik"), make_text_item("Text", "Chest, two views")),
            make_container(("59776-5", "LN", "Befund"), make_text_item("Text", FINDINGS_TEXT)),
            make_container(
                ("19005-8", "LN", "Beurteilung"), make_text_item(("121071", "DCM", "Finding"), IMPRESSION_TEXT)
            ),
            make_container(("18783-1", "LN", "Empfehlung"), make_text_item("Text", "CT for the nodule.")),
        ],
        [
            make_text_item(("121071", "DCM", "Befund"), FINDINGS_TEXT),
            make_text_item(("121077", "DCM", "Fazit"), IMPRESSION_TEXT),
        ],
        [
            make_text_item("Indication", "Pneumonia"),
            make_text_item("FINDINGS", FINDINGS_TEXT),
            make_text_item("Opinion", IMPRESSION_TEXT),
        ],
        [
            make_text_item("Impression", f"IMPRESSION: {IMPRESSION_TEXT}\r\nSigned by Dr. Phantom"),
            make_text_item("Findings", FINDINGS_TEXT),
        ],
        [
            make_container(
                "Findings", make_text_item("Finding", FINDINGS_TEXT), make_text_item("Impression", IMPRESSION_TEXT)
            )
        ],
        [
            make_container("Findings", make_text_item("Comment", FINDINGS_TEXT)),
            make_text_item("Impression", IMPRESSION_TEXT),
        ],
        [
            make_text_item("Requested because", "Pneumonia"),
            make_text_item("Findings", FINDINGS_TEXT),
            make_text_item("Impression", IMPRESSION_TEXT),
        ],
        [
            make_container(
                "Report",
                make_container("Results", make_text_item("Body", FINDINGS_TEXT)),
                make_text_item("Summary", IMPRESSION_TEXT),
            )
        ],
        [
            make_text_item("Patient Name", "Ada Phantom"),
            make_text_item("Dictation", FINDINGS_TEXT),
            make_text_item("Impression", IMPRESSION_TEXT),
        ],
        *(
            [make_text_item(name, f"HISTORY: Pneumonia.\r\nFINDINGS: {FINDINGS_TEXT}\r\nIMPRESSION: {IMPRESSION_TEXT}")]
            for name in ("Finding", "Report Text", "Unknown", "Impression", "History", "Procedure Description")
        ),
        [
            make_text_item("Line", line)
            for line in f"HISTORY\nPneumonia\n\nFINDINGS\n{FINDINGS_TEXT}\nIMPRESSION\n{IMPRESSION_TEXT}".split("\n")
        ],
    ],
)
def test_read_sr_returns_same_sections_for_common_layouts(content):
    assert parse_content(*content) == (FINDINGS_TEXT, IMPRESSION_TEXT)


def test_read_sr_formats_coded_items_with_names_negations_and_sizes():
    size = make_dataset(NumericValue="8", MeasurementUnitsCodeSequence=make_code_sequence("mm", "UCUM", "millimeter"))
    modifiers = [
        make_code_item("Laterality", "Left", "HAS CONCEPT MOD"),
        make_content_item("NUM", "Diameter", MeasuredValueSequence=[size]),
    ]
    findings = make_container(
        "Findings",
        make_text_item("Pneumothorax", "None"),
        make_container("Right lung", make_text_item("Finding", "Clear.")),
        make_code_item(
            "Finding", "Effusion", ContentSequence=[make_code_item("Presence", "Absent", "HAS CONCEPT MOD")]
        ),
        make_code_item("Finding", "Nodule", ContentSequence=modifiers),
    )
    actual, _ = parse_content(
        findings,
        make_container("Impressions", make_text_item("Impression", IMPRESSION_TEXT)),
        make_text_item("Addendum", "Mass."),
    )
    assert (
        actual
        == "Pneumothorax: None\nRight lung:\nClear.\nEffusion: Absent\nNodule: Left, Diameter: 8 mm\nAddendum: Mass."
    )


@pytest.mark.parametrize(
    ("flags", "final"),
    [
        ({"CompletionFlag": "COMPLETE", "PreliminaryFlag": None}, False),
        ({"VerificationFlag": "VERIFIED", "PreliminaryFlag": None}, True),
        ({"PreliminaryFlag": "FINAL"}, True),
        ({"CompletionFlag": None, "VerificationFlag": None, "PreliminaryFlag": None}, False),
    ],
)
def test_read_sr_sets_is_final_when_verified_or_flagged_final(flags, final):
    assert read_sr(make_text_sr(FINDINGS_TEXT, **flags)).is_final is final


@pytest.mark.parametrize(
    ("text", "addendum"),
    [
        ("ADDENDUM: Discussed with the ward at 10:15.", True),
        ("ADDENDUM:\nFINDINGS: The heart is normal.\nIMPRESSION: Normal.", True),
        ("Phantom Heart Hospital\nHistory: Cough. Pneumonia.\nADDENDUM: The heart is normal.", True),
        ("Findings: No change.\nADDENDUM: Mass.", False),
        ("ADDENDUM: Mass.\nORIGINAL REPORT\nFindings: Edema.", False),
        ("Comparison: None.\nSmall effusion.\nADDENDUM: Mass.", False),
        ("Situs inversus.", False),
    ],
)
def test_read_sr_sets_is_addendum_only_without_other_findings(text, addendum):
    assert read_sr(make_text_sr("", ContentSequence=[make_text_item("Dictation", text)])).is_addendum is addendum


PERSON, DEVICE = make_observer_context("Person"), make_observer_context("Device")
RECORDER = make_content_item(
    "CODE",
    ("113876", "DCM", "Device Role in Procedure"),
    OBSERVATION_CONTEXT,
    ConceptCodeSequence=make_code_sequence("121097", "DCM", "Recording"),
)
ALGORITHM = make_content_item("TEXT", ("111001", "DCM", "Algorithm Name"), "HAS CONCEPT MOD", TextValue="Phantom AI")


def make_author_attributes(*observer_types):
    return {"AuthorObserverSequence": [make_dataset(ObserverType=name) for name in observer_types]}


def make_equipment_attributes(*purpose):
    return {
        "ContributingEquipmentSequence": [make_dataset(PurposeOfReferenceCodeSequence=make_code_sequence(*purpose))]
    }


@pytest.mark.parametrize(
    ("context", "attributes", "is_device_authored"),
    [
        ([], {"ManufacturerModelName": "Dictate", "DeviceSerialNumber": "1", "DeviceUID": "1.2"}, False),
        (PERSON, make_equipment_attributes("109102", "DCM", "Processing Equipment"), False),
        ([], make_equipment_attributes("109103", "DCM", "Modifying Equipment"), False),
        ([*PERSON, *DEVICE], {"final": True}, False),
        ([*PERSON, *DEVICE, RECORDER], {}, False),
        (DEVICE, make_author_attributes("PSN"), False),
        ([*PERSON, *DEVICE], {}, True),
        ([*PERSON, *DEVICE], {"PreliminaryFlag": "FINAL"}, True),
        (DEVICE, {"final": True}, True),
        (DEVICE[1:], {}, True),
        ([*DEVICE, RECORDER], {}, True),
        ([], make_author_attributes("DEV"), True),
        (PERSON, make_author_attributes("PSN", "DEV"), True),
        ([*PERSON, make_container("Findings", *DEVICE)], {"final": True}, True),
        ([*PERSON, make_container("Findings", ALGORITHM)], {"final": True}, True),
        (PERSON, make_equipment_attributes("Newcode1", "99IHE", "Processing Algorithm"), True),
        ([], make_equipment_attributes("109102", "DCM", "Processing Equipment"), True),
        ([], {"ConceptNameCodeSequence": make_code_sequence("126000", "DCM", "Imaging Measurement Report")}, True),
        (PERSON, {"Manufacturer": "cxrd", "final": True}, True),
    ],
)
def test_read_sr_sets_is_device_authored_unless_person_is_responsible(context, attributes, is_device_authored):
    report = make_text_sr("", ContentSequence=[*context, make_text_item("Finding", FINDINGS_TEXT)], **attributes)
    assert read_sr(report).is_device_authored is is_device_authored


@pytest.mark.parametrize("kind", SR_KINDS)
@pytest.mark.parametrize("manufacturer", ["cxrd", "Rewritten by a router"])
def test_read_sr_sets_is_device_authored_for_own_output(kind, manufacturer):
    report = build_report_dataset(kind=kind)
    report.Manufacturer = manufacturer
    assert is_sr(report)
    assert read_sr(report).is_device_authored


@pytest.mark.slow
def test_read_sr_parses_report_from_highdicom(tmp_path):
    import highdicom as hd  # slow to import
    from pydicom.sr.codedict import codes

    def make_section(heading, name, *texts):
        section = hd.sr.ContainerContentItem(heading, relationship_type="CONTAINS")
        section.ContentSequence = [hd.sr.TextContentItem(name, text, relationship_type="CONTAINS") for text in texts]
        return section

    root = hd.sr.ContainerContentItem(codes.LN.DiagnosticImagingReport)
    root.ContentSequence = [
        *hd.sr.ObserverContext(codes.DCM.Person, hd.sr.PersonObserverIdentifyingAttributes("Phantom^Reader")),
        make_section(codes.LN.History, codes.LN.History, "Pneumonia."),
        make_section(codes.LN.Findings, codes.DCM.Finding, *FINDINGS_TEXT.split("\n")),
        make_section(codes.LN.Conclusions, codes.DCM.Conclusion, IMPRESSION_TEXT),
    ]
    report = hd.sr.EnhancedSR(
        [make_chest_film()], root, hd.UID(), 2, hd.UID(), 1, is_complete=True, specific_character_set="ISO_IR 192"
    )
    assert summarise_sr(read_header(save_dataset(report, tmp_path / "report"))) == (
        FINDINGS_TEXT,
        IMPRESSION_TEXT,
        False,
        False,
    )


@pytest.mark.slow
def test_read_sr_parses_latin_1_report_from_dcmtk(tmp_path):
    save_dataset(
        make_text_sr("Effusion of 2 ± 1 cm.", impression=IMPRESSION_TEXT, SpecificCharacterSet="ISO_IR 100"),
        tmp_path / "a",
    )
    subprocess.run([require_program("dsr2xml"), tmp_path / "a", tmp_path / "a.xml"], check=True)
    subprocess.run([require_program("xml2dsr"), "--length-undefined", tmp_path / "a.xml", tmp_path / "b"], check=True)
    assert summarise_sr(read_header(tmp_path / "b")) == ("Effusion of 2 ± 1 cm.", IMPRESSION_TEXT, False, False)


@pytest.mark.slow
def test_read_sr_decodes_latin_9_without_importing_daemon(tmp_path):
    report = make_text_sr("Pulmonary ?dema.", SpecificCharacterSet="ISO_IR 100")
    path = save_dataset(report, tmp_path / "report")
    # Patch the bytes, so that the file does not depend on this process's character sets. 0xBD is "½" in Latin-1.
    path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"ISO_IR 203").replace(b"?dema", b"\xbddema"))
    script = f"""
import json, pathlib, sys
from cxrd_models.films import read_header
from cxrd_models.report_text import read_sr
print(json.dumps([read_sr(read_header(pathlib.Path({str(path)!r}))).findings, "cxrd" in sys.modules]))
"""

    findings, is_daemon_imported = json.loads(subprocess.check_output([sys.executable, "-c", script]))

    assert findings == "Pulmonary œdema."
    assert not is_daemon_imported


def test_read_sr_joins_continuous_items_into_one_sentence():
    parsed = read_sr(dcmread(get_testdata_file("test-SR.dcm", download=False)))
    assert parsed.is_final
    assert re.sub(r" \(.*?\)", "", parsed.findings).splitlines()[0] == "A mass of 3 cm was detected."


def make_nested_content(depth):
    if depth == 0:
        return [make_text_item("Finding", "Secret.")]
    return [make_container("Findings", *make_nested_content(depth - 1))]


@pytest.mark.parametrize(
    "make_content",
    [
        pytest.param(lambda: make_nested_content(40), id="depth"),
        pytest.param(lambda: make_nested_content(0) * 10_001, id="item-count", marks=pytest.mark.slow),
        pytest.param(lambda: [make_text_item("Finding", "Secret. " * 130_000)], id="character-count"),
    ],
)
def test_read_sr_raises_without_report_text_when_limit_is_exceeded(make_content):
    with pytest.raises(FilmFailedError, match="no dictated report has") as error:
        parse_content(*make_content())
    assert "Secret" not in str(error.value)


def test_read_sr_raises_when_content_is_damaged():
    report = make_text_sr("", ContentSequence=None)
    report.add_new("ContentSequence", "LO", "Secret")
    with pytest.raises(FilmFailedError, match=r"damaged \(\w+\); export it again"):
        read_sr(report)
