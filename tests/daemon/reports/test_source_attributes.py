"""The attributes that a report copies from a valid or invalid film header."""

import copy
import logging
import warnings
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.uid import ExplicitVRBigEndian, ImplicitVRLittleEndian

from cxrd.reports import ReportKind, build_report, build_withdrawal, report_text
from cxrd_models.errors import FilmFailedError
from tests.daemon.reports.cases import (
    PIXELS,
    TYPE_2_KEYWORDS,
    build_report_dataset,
    make_analysis,
    make_dataset,
    make_header,
    read_report,
    save_report,
    set_raw_values,
)
from tests.support.images import make_chest_film
from tests.support.validators import run_dciodvfy

DESCRIPTIVE_KEYWORDS = [
    "PatientAge",
    "PatientBirthDate",
    "PatientSex",
    "StudyTime",
    "StudyDescription",
    "ReferringPhysicianName",
    "TimezoneOffsetFromUTC",
    "RequestAttributesSequence",
    "ProcedureCodeSequence",
]
ARBITRARY_VALUES = st.binary(max_size=80) | st.text("0129+-.:^= MY", max_size=10).map(str.encode)


def get_raw_value(dataset, keyword):
    return dataset.get_item(keyword).value.rstrip(b"\0 ")


@pytest.mark.parametrize("missing_keyword", TYPE_2_KEYWORDS)
def test_missing_type_2_attribute_is_empty_and_others_are_copied(missing_keyword):
    film = make_header(**{"ReferringPhysicianName": "Made^Up", missing_keyword: None})
    dataset = build_report_dataset(film)
    assert dataset[missing_keyword].is_empty
    for keyword in set(TYPE_2_KEYWORDS) - {missing_keyword}:
        assert dataset[keyword].value == film[keyword].value


def test_film_with_private_sop_class_and_no_orientation_is_reported(kind):
    private_sop_class = "1.2.392.200036.9125.1.1.2"
    dataset = build_report_dataset(make_header(SOPClassUID=private_sop_class, PatientOrientation=None), kind=kind)
    series = dataset.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
    assert series.ReferencedSOPSequence[0].ReferencedSOPClassUID == private_sop_class


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("PatientBirthDate", b"00000000", ""),
        ("PatientBirthDate", b"1970.03.04", "19700304"),
        ("StudyDate", b"2024-01-01", "20240101"),
        ("StudyDate", b"20240230", ""),
        ("StudyDate", b"01/02/2024", ""),
        ("StudyDate", b"20240101\\20240102", ""),
        ("StudyTime", b"10:10:10", "101010"),
        ("StudyTime", b"9:05", "0905"),
        ("StudyTime", b"101010.12345678", "101010.123456"),
        ("StudyTime", b"256161", ""),
        ("PatientSex", b"m", "M"),
        ("PatientSex", b"Female", "F"),
        ("PatientSex", b"U", ""),
        ("PatientAge", b"62", None),
        ("TimezoneOffsetFromUTC", b"CET", None),
        ("StudyDescription", b"Chest\tPA", "Chest PA"),
        ("StudyDescription", b"x" * 65, None),
        ("ReferringPhysicianName", b"One^Doctor\\Two^Doctor", ""),
    ],
)
def test_invalid_value_is_repaired_or_omitted_and_only_keyword_is_logged(keyword, value, expected, caplog):
    film = make_header(**{keyword: value})
    with caplog.at_level(logging.INFO, "cxrd"):
        dataset = build_report_dataset(film)
    assert dataset.get(keyword) == expected
    action = "repairs" if expected else "omits"
    assert caplog.messages == [f"The film's {keyword} is invalid; the report {action} it"]


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("PatientName", b"TEST ONE"),
        ("PatientName", b"Doe^Jane^^^=="),
        ("PatientName", b"Doe^" + b"Long" * 20),
        ("PatientName", b"Doe^Jane\\Roe^Jane"),
        ("PatientID", b" 00a-1"),
        ("PatientID", b"9" * 70),
        ("IssuerOfPatientID", b"Ward&1.2.3&ISO"),
        ("AccessionNumber", b"LONGER-THAN-SIXTEEN"),
        ("StudyInstanceUID", b"1.2.03.4"),
        ("StudyInstanceUID", b"1.2.3.9f8e7d"),
    ],
)
def test_invalid_identity_is_copied_exactly_and_never_logged(kind, keyword, value, caplog, capfd):
    film = make_header(**{keyword: value})
    caplog.clear()
    with caplog.at_level(logging.DEBUG), warnings.catch_warnings(action="error"):
        first_report = build_report(kind, make_analysis(), film)
        dataset = build_report_dataset(film, kind=kind, others=[film], predecessor=first_report.data)
    assert get_raw_value(dataset, keyword) == value
    assert caplog.text == ""
    assert capfd.readouterr() == ("", "")
    assert value.decode() not in repr(first_report)


def test_issuers_and_requests_are_copied(kind):
    universal_id = {"UniversalEntityID": "1.2.3", "UniversalEntityIDType": "ISO"}
    film = make_header(
        IssuerOfPatientID="North",
        IssuerOfPatientIDQualifiersSequence=[make_dataset(**universal_id, IdentifierTypeCode="MR")],
        IssuerOfAccessionNumberSequence=[make_dataset(LocalNamespaceEntityID="RIS", **universal_id)],
        RequestAttributesSequence=[make_dataset(RequestedProcedureID="P1"), make_dataset(AccessionNumber="SECOND")],
    )
    dataset = build_report_dataset(film, kind=kind)
    for keyword in ("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence"):
        assert dataset[keyword] == film[keyword]
    first_request, second_request = dataset.ReferencedRequestSequence
    assert (first_request.RequestedProcedureID, first_request.AccessionNumber) == ("P1", film.AccessionNumber)
    assert first_request.IssuerOfAccessionNumberSequence == film.IssuerOfAccessionNumberSequence
    assert second_request.AccessionNumber == "SECOND"
    assert "IssuerOfAccessionNumberSequence" not in second_request


@pytest.mark.parametrize(
    ("character_set", "value", "expected"),
    [
        ("ISO_IR 6", b"Miller^George", "Miller^George"),
        ("NO SUCH SET", b"Miller^George", "Miller^George"),
        (["ISO 2022 IR 100", "ISO 2022 IR 144"], b"J\xf6rg^\x1b-L" + "Иван".encode("iso8859-5"), "Jörg^Иван"),
        (["", "ISO 2022 IR 87"], "山田^太郎".encode("iso2022_jp"), "山田^太郎"),
        (["", "ISO 2022 IR 58"], b"\x1b$)A" + "王".encode("gb2312"), "王"),
    ],
)
def test_ascii_and_iso_2022_text_is_written_in_utf_8_at_every_depth(character_set, value, expected):
    procedure = make_dataset(CodeValue="1", CodingSchemeDesignator="L", CodeMeaning=value)
    film = make_header(SpecificCharacterSet=character_set, PatientName=value, ProcedureCodeSequence=[procedure])
    dataset = build_report_dataset(film)
    assert dataset.SpecificCharacterSet == "ISO_IR 192"
    assert get_raw_value(dataset, "PatientName") == expected.encode()
    assert get_raw_value(dataset.PerformedProcedureCodeSequence[0], "CodeMeaning") == expected.encode()


@pytest.mark.filterwarnings("ignore:Failed to decode", "ignore:Incorrect value", "ignore:Unknown encoding")
@pytest.mark.parametrize(
    ("film_term", "name", "expected_term"),
    [
        (None, "Müller^Jörg".encode(), "ISO_IR 192"),
        (None, "Иванов^Пётр".encode("cp1251"), None),
        (None, "Müller^Jörg".encode("latin-1"), None),
        ("ISO_IR 6", "Иванов^Пётр".encode("cp1251"), None),
        ("NO SUCH SET", "Иванов^Пётр".encode(), "ISO_IR 192"),
        ("ISO_IR 100", "Müller^Jörg".encode("latin-1"), "ISO_IR 100"),
        ("ISO IR 100", "Müller^Jörg".encode("latin-1"), "ISO_IR 100"),
        ("ISO_IR 100", "Müller^Jörg".encode(), "ISO_IR 100"),
        ("ISO_IR 192", "Müller^Jörg".encode("latin-1"), "ISO_IR 192"),
        ("ISO_IR 203", "Bœuf^Jörg".encode("iso8859-15"), "ISO_IR 203"),
        ("GB18030", "王^小东".encode("gb18030"), "GB18030"),
    ],
)
def test_report_and_withdrawal_keep_bytes_of_name(film_term, name, expected_term):
    film = make_header(SpecificCharacterSet=film_term, PatientName=name)
    report = build_report(ReportKind.TEXT, make_analysis(), film)
    for dataset in map(read_report, (report, build_withdrawal(ReportKind.TEXT, "Wrong film", report.data))):
        assert get_raw_value(dataset, "PatientName") == name
        assert dataset.get("SpecificCharacterSet") == expected_term


def test_undeclared_character_set_is_kept_in_descriptions_and_draft_is_ascii(any_kind):
    value = "Грудная клетка".encode("cp1251")
    film = make_header(StudyDescription=value, ReferringPhysicianName=value)
    result = make_analysis(caveat="Œdème ≥ 2 cm, ≠ 1½")
    report = build_report(any_kind, result, film, pixels=PIXELS)
    dataset = read_report(report)
    assert get_raw_value(dataset, "StudyDescription") == get_raw_value(dataset, "ReferringPhysicianName") == value
    assert any_kind is ReportKind.PICTURE or b"[U+0152]deme >= 2 cm, [U+2260] 1[U+00BD]" in report.data


def test_report_is_in_utf_8_if_declared_character_set_lacks_a_character_of_draft():
    film = make_header(SpecificCharacterSet="ISO_IR 100", PatientName="Müller".encode("latin-1"))
    dataset = build_report_dataset(film, make_analysis(impression="≥ 2 cm"))
    assert (dataset.SpecificCharacterSet, dataset.PatientName) == ("ISO_IR 192", "Müller")
    assert "≥ 2 cm" in report_text(dataset)


def test_name_longer_than_64_bytes_in_utf_8_is_not_truncated():
    name = "Константинопольская^Александра^Владимировна"
    film = make_header(SpecificCharacterSet="ISO_IR 144", PatientName=name.encode("iso8859-5"))
    assert build_report_dataset(film).PatientName == name


@pytest.mark.filterwarnings("ignore:Failed to decode")
@pytest.mark.parametrize("keyword", ["PatientID", "IssuerOfPatientID", "AccessionNumber"])
def test_build_report_rejects_undecodable_identifier(keyword):
    film = make_header(SpecificCharacterSet="ISO_IR 192", **{keyword: b"SECRET\xfc1"})
    with pytest.raises(FilmFailedError, match=f"{keyword} is not in the character set") as exception_info:
        build_report_dataset(film)
    assert "SECRET" not in str(exception_info.value)


def test_build_report_rejects_identity_that_changes_when_encoded():
    with pytest.raises(FilmFailedError, match="cannot be written"):
        build_report_dataset(make_chest_film(PatientID="A\udcfc1"))


@pytest.mark.parametrize("keyword", ["StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID"])
@pytest.mark.parametrize("value", [None, b"", b"../1.2", b"1.2\\1.3", b"1" * 66])
def test_build_report_rejects_film_with_unusable_uid(keyword, value):
    film = make_header()
    del film[keyword]
    if value is not None:
        set_raw_values(film, **{keyword: value})
    with pytest.raises(FilmFailedError, match=f"no usable {keyword}"):
        build_report_dataset(film)


@pytest.mark.parametrize("transfer_syntax", [ImplicitVRLittleEndian, ExplicitVRBigEndian])
def test_copied_values_are_independent_of_transfer_syntax(transfer_syntax):
    issuer = [make_dataset(LocalNamespaceEntityID="Röntgen")]
    film = make_chest_film(
        SpecificCharacterSet="ISO_IR 100", PatientName="Jörg^A", IssuerOfAccessionNumberSequence=issuer
    )
    film.file_meta.TransferSyntaxUID = transfer_syntax
    file = BytesIO()
    film.save_as(file, enforce_file_format=True)
    dataset = build_report_dataset(dcmread(BytesIO(file.getvalue())))
    assert (dataset.PatientName, dataset.IssuerOfAccessionNumberSequence) == ("Jörg^A", issuer)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_build_report_does_not_modify_film_header(kind):
    film = make_header(StudyDate=b"2024-01-01", AccessionNumber=None, SpecificCharacterSet="ISO_IR 100")
    original_film = copy.deepcopy(film)
    build_report_dataset(film, kind=kind)
    assert film == original_film


def test_damaged_descriptive_sequence_is_omitted():
    film = make_header()
    set_raw_values(film, ProcedureCodeSequence=b"\xfe\xff")
    assert build_report_dataset(film).PerformedProcedureCodeSequence == []


def test_build_report_rejects_damaged_issuer_sequence():
    film = make_header()
    set_raw_values(film, IssuerOfAccessionNumberSequence=b"\xfe\xff")
    with pytest.raises(FilmFailedError, match="IssuerOfAccessionNumberSequence is damaged"):
        build_report_dataset(film)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(st.dictionaries(st.sampled_from(DESCRIPTIVE_KEYWORDS), ARBITRARY_VALUES))
def test_sr_is_valid_for_arbitrary_descriptive_values(tmp_path_factory, raw_values):
    film = make_header(SpecificCharacterSet="ISO_IR 100")
    set_raw_values(film, **raw_values)
    path = save_report(build_report(ReportKind.TEXT, make_analysis(), film), tmp_path_factory.mktemp("report"))
    assert run_dciodvfy(path) == []
