"""Compares the tables about created instances in docs/conformance.md and docs/reports.md with real reports."""

import re
import tomllib
from importlib.resources import files

import pytest
from pydicom import charset

from cxrd.reports import SR_KINDS, ReportKind, build_report, build_withdrawal
from cxrd.reports.codes import FINDING_CODES
from tests.daemon.reports.cases import NOT_ANALYSED_RESULT, PIXELS, build_report_dataset, make_header, read_report
from tests.support.dictations import make_code_sequence, make_dataset
from tests.support.manual import read_section, read_table, split_cell

PAGE = "conformance.md"
# By ISO-IR number: a name, Python's codec, and the end of the escape sequence (PS3.3 tables C.12-3 and C.12-4).
SAMPLE_NAMES = {
    "6": ("Doe", "ascii", b"(B"),
    "13": ("ﾔﾏﾀﾞ", "shift_jis", b")I"),
    "100": ("Müller", "latin_1", b"-A"),
    "101": ("Dvořák", "iso8859_2", b"-B"),
    "109": ("Ġużè", "iso8859_3", b"-C"),
    "110": ("Bērziņš", "iso8859_4", b"-D"),
    "126": ("Δήμητρα", "iso8859_7", b"-F"),
    "127": ("نزار", "iso8859_6", b"-G"),
    "138": ("דבורה", "iso8859_8", b"-H"),
    "144": ("Жуков", "iso8859_5", b"-L"),
    "148": ("Şahin", "iso8859_9", b"-M"),
    "166": ("สมชาย", "tis_620", b"-T"),
    "203": ("Bœuf", "iso8859_15", b"-b"),
    "58": ("王小东", "gb2312", b"$)A"),
    "149": ("홍길동", "euc_kr", b"$)C"),
    "87": ("山田", "iso2022_jp", b""),  # these two codecs write their own escape sequences
    "159": ("鷗", "iso2022_jp_2", b""),
}


@pytest.mark.parametrize("kind", ReportKind)
def test_report_attributes_and_their_sources_are_as_documented(kind):
    procedure = make_code_sequence("CHEST", "99SITE", "Chest")
    film = make_header(
        InstanceNumber=7,
        LossyImageCompression="01",
        IssuerOfPatientID="SITE",
        IssuerOfPatientIDQualifiersSequence=[make_dataset(UniversalEntityID="2.25.1", UniversalEntityIDType="ISO")],
        IssuerOfAccessionNumberSequence=[make_dataset(LocalNamespaceEntityID="SITE")],
        PatientAge="054Y",
        ReferringPhysicianName="Phantom^Doctor",
        StudyDescription="Chest",
        InstitutionName="Phantom Hospital",
        TimezoneOffsetFromUTC="+0100",
        ProcedureCodeSequence=procedure,
        RequestAttributesSequence=[make_dataset(RequestedProcedureID="R1")],
    )
    uid_keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
    minimal_film = make_dataset(**{keyword: film.get(keyword) for keyword in uid_keywords})
    rows = read_table(PAGE, "Attributes of every report")
    kind_names = {ReportKind.PICTURE: "a picture", ReportKind.PRESENTATION_STATE: "a presentation state"}
    rows += read_table(PAGE, f"Attributes of {kind_names.get(kind, 'an SR')}")
    required_sources = {name: source for _, source, names, _ in rows for name in split_cell(names)}
    optional_sources = {name: source for _, source, _, names in rows for name in split_cell(names)}

    minimal_report = build_report(kind, NOT_ANALYSED_RESULT, minimal_film)
    withdrawal = build_withdrawal(kind, "Wrong film", minimal_report.data)
    undeclared_report = build_report(kind, NOT_ANALYSED_RESULT, make_header(PatientName=b"M\xfcller"))
    attribute_names = [
        {element.name for element in read_report(report)} for report in (minimal_report, withdrawal, undeclared_report)
    ]
    assert set.intersection(*attribute_names) == set(required_sources)

    predecessor = build_report(kind, NOT_ANALYSED_RESULT, film).data
    full_report = build_report_dataset(film, kind=kind, pixels=PIXELS, predecessor=predecessor)
    del film[0x00280002:0x00280104]  # the Image Pixel attributes equal the picture's by coincidence
    copied_names = {element.name for element in full_report if film.get(element.tag) == element}
    if kind in SR_KINDS:
        assert full_report.PerformedProcedureCodeSequence == procedure
        assert full_report.ReferencedRequestSequence[0].RequestedProcedureID == "R1"
        copied_names |= {"Performed Procedure Code Sequence", "Referenced Request Sequence"}
    if kind is ReportKind.PRESENTATION_STATE:
        assert "Laterality" in attribute_names[0]
        del optional_sources["Laterality"]
        copied_names.remove("Body Part Examined")  # equal to the film's by coincidence
    actual_sources = {element.name: "Film" if element.name in copied_names else "cxrd" for element in full_report}
    assert actual_sources == required_sources | optional_sources
    assert not any(element.is_private for element in full_report.iterall())


def test_sr_templates_and_series_numbers_are_as_documented():
    rows = read_table("reports.md", "Reports")
    assert [kind for kind, *_ in rows] == list(SR_KINDS)
    for kind, template, class_name, series_number, _ in rows:
        report = build_report_dataset(kind=ReportKind(kind))
        assert report.ContentTemplateSequence[0].TemplateIdentifier == template.split()[1]
        assert report.SOPClassUID.name == f"{class_name} Storage"
        assert str(report.SeriesNumber) == series_number


def test_private_codes_are_as_documented():
    codes = tomllib.loads(files("cxrd.reports").joinpath("codes.toml").read_text()).values()
    private_codes = {(value, scheme, meaning) for value, scheme, meaning in codes if scheme.startswith("99")}
    assert set(read_table(PAGE, "Private codes")) == private_codes
    documented_prefixes = re.findall(r"`(\w+)`\s\(([\w\s]+)\)", read_section(PAGE, "Finding prefixes"))
    assert {(prefix, " ".join(name.split())) for prefix, name in documented_prefixes} == {
        (codes.prefix, finding.lower()) for finding, codes in FINDING_CODES.items() if codes.prefix
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unknown encoding")
def test_patient_name_reaches_report_from_each_documented_character_set():
    single_byte, multi_byte, standalone = (split_cell(cell) for _, cell in read_table(PAGE, "Character sets"))
    # By Specific Character Set: a name and its encoding.
    cases = {term: ("王小东", "王小东".encode(term.replace("ISO_IR 192", "utf-8"))) for term in standalone}
    for number in single_byte + multi_byte:
        name, codec, escape_suffix = SAMPLE_NAMES[number]
        escape_sequence = b"\x1b" + escape_suffix if escape_suffix else b""
        cases[f"\\ISO 2022 IR {number}"] = name, escape_sequence + name.encode(codec)
        if number in single_byte:
            cases[f"ISO_IR {number}"] = name, name.encode(codec)
    nonstandard_terms = {"", "ISO 2022 58", "ISO 2022 GBK"}
    assert {term.lstrip("\\") for term in cases} == set(charset.python_encoding) - nonstandard_terms

    cases |= dict.fromkeys(["", "UNKNOWN"], ("Müller", b"M\xfcller"))
    for term, (name, encoded_name) in cases.items():
        report = build_report_dataset(make_header(SpecificCharacterSet=term, PatientName=encoded_name))
        expected_bytes = name.encode() if "2022" in term else encoded_name
        assert report.get_item("PatientName").value.rstrip() == expected_bytes, term
        assert str(report.PatientName) == name, term
