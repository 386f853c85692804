"""Parsing of an ORU's syntax, identifiers, status and times."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrd.hl7.errors import MessageError
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import Rejection
from tests.daemon.intake.hl7.parsing import parse_content, parse_dictations, parse_identifiers
from tests.support.hl7 import FINDINGS, build_message, build_msh, build_obr, build_obx, build_oru_message, build_pid

NEGATIVE_FINDING = "No pleural effusion."
IMPRESSION = "Left pneumothorax."
BOTH_FINDINGS = f"{FINDINGS}\n{NEGATIVE_FINDING}"


def build_message_with_statuses(result_status, observation_status):
    return build_oru_message(build_obx(f11=observation_status), order=build_obr(f25=result_status))


@pytest.mark.parametrize("version", ["2.3", "2.3.1", "2.4", "2.5", "2.6", "2.7.1", "2.8"])
def test_each_version_is_parsed(version):
    encoding_characters = "^~\\&#" if version >= "2.7" else "^~\\&"
    header = build_msh(f12=version, f2=encoding_characters, f9="ORU" if version == "2.3" else "ORU^R01")
    assert parse_content(build_oru_message(header=header)).findings == FINDINGS


@pytest.mark.parametrize("line_ending", [b"\r", b"\n", b"\r\n", b"\r\r"])
def test_custom_delimiters_line_endings_and_byte_order_mark_are_accepted(line_ending):
    standard_message = build_oru_message(
        "PV1",
        build_obx(rf"{FINDINGS}\.br\{NEGATIVE_FINDING}", "&GDT"),
        build_obx(IMPRESSION, "&IMP"),
        patient=build_pid(f3="7^^^A&1.2"),
    )
    delimiter_table = bytes.maketrans(b"|^~\\&", b"!*]$@")
    message = b"\xef\xbb\xbf" + standard_message.translate(delimiter_table).replace(b"\r", line_ending)
    assert parse_content(message).findings == BOTH_FINDINGS
    assert parse_identifiers(message).patient_id == "7"
    assert len(parse_identifiers(message).issuers) == 2


@pytest.mark.parametrize(
    ("msh_18", "codec", "family_name", "settings"),
    [
        ("", "utf-8", "Müller", {}),
        ("", "iso8859-2", "Łukasz", {"character_set": "8859/2"}),
        ("8859/1", "cp1252", "O\u2019Müller", {}),
        ("8859/15", "iso8859-15", "Bœuf", {}),
        ("UTF-8", "utf-8", "Łukasz", {"character_set": "8859/1"}),
        # The encodings of the next three names contain the bytes of delimiters.
        ("~ISO IR87", "iso2022-jp", "日本", {}),
        ("BIG-5", "big5", "許功", {}),
        ("GB 18030-2000", "gb18030", "億", {}),
    ],
)
def test_name_is_decoded_in_each_character_set(msh_18, codec, family_name, settings):
    hexadecimal_name = rf"\X{family_name.encode(codec).hex()}\ "
    for name_field in (family_name, hexadecimal_name):
        patient = build_pid(f5=f"{name_field}^Ann")
        message = build_oru_message(header=build_msh(f18=msh_18), patient=patient, encoding=codec)
        identifiers = parse_identifiers(message, **settings)
        assert (identifiers.patient_name, identifiers.birth_date) == (f"{family_name}^Ann", "19700304")


@pytest.mark.parametrize(
    ("pid_3", "settings", "expected_id"),
    [
        ("1", {}, "1"),
        ("1^^^^SS~2^^^A^MR~3^^^A^AN", {}, "2"),
        ("~UNKNOWN~2^^^A~2^^^A^PT", {}, "2"),
        ("1^^^A^MR~2^^^B^MR", {}, ""),
        ("1~2", {}, ""),
        ("3^^^A^AN", {}, ""),
        ('""', {}, ""),
        ("1^^^A^MR~2^^^B^MR", {"assigning_authority": "B"}, "2"),
        ("1^^^A^MR~2^^^&1.2.3&ISO", {"assigning_authority": "1.2.3"}, "2"),
        ("1^^^A^MR", {"assigning_authority": "B"}, ""),
        ("1^^^A^MR~2^^^NHS^NH", {"identifier_type": "NH"}, "2"),
    ],
)
def test_patient_id_is_used_only_if_exactly_one_matches(pid_3, settings, expected_id):
    message = build_oru_message(patient=build_pid(f3=pid_3))
    assert parse_identifiers(message, **settings).patient_id == expected_id
    if not expected_id:
        assert "`assigning_authority`" in parse_content(message, **settings).reason


def test_accession_number_is_read_only_from_configured_field():
    assert parse_identifiers(build_oru_message(), accession_field="OBR-3").accession_number == "ORDER9"

    message_with_orc = build_message(build_msh(), build_pid(), "ORC|RE||A7^RIS", build_obr(f3=""), build_obx())
    identifiers = parse_identifiers(message_with_orc, accession_field="OBR-3")
    assert (identifiers.accession_number, list(identifiers.issuers.values())) == ("A7", ["RIS"])

    rejection = parse_content(build_oru_message(order=build_obr(f18="")), accession_field="OBR-18")
    assert "`accession_field`" in rejection.reason


def test_accession_number_defaults_to_obr_18_then_obr_3():
    assert parse_identifiers(build_oru_message()).accession_number == "ACC000001"
    assert parse_identifiers(build_oru_message(order=build_obr(f3="A7", f18=""))).accession_number == "A7"
    assert "`accession_field`" in parse_content(build_oru_message(order=build_obr(f3="", f18=""))).reason


def test_text_is_grouped_by_patient_and_accession_number():
    message = build_message(
        build_msh(),
        build_pid(1),
        *(build_obr(1), build_obx()),
        *(build_obr(2), build_obx("Two.")),
        *(build_obr(1), build_obx(NEGATIVE_FINDING)),
        *(build_pid(3), build_obx("This describes the patient.")),
        *("ORC|RE", build_obr(3), build_obx("Three.")),
    )
    dictations = [
        (metadata.identifiers.patient_id, metadata.identifiers.accession_number, content.findings)
        for metadata, content in parse_dictations(message)
    ]
    assert dictations == [
        ("PHANTOM0001", "ACC000001", BOTH_FINDINGS),
        ("PHANTOM0001", "ACC000002", "Two."),
        ("PHANTOM0003", "ACC000003", "Three."),
    ]


@pytest.mark.parametrize(
    ("result_status", "observation_status", "expected"),
    [
        *((result_status, "P", "preliminary") for result_status in ("P", "R", "A", "M", "", "Prelim")),
        *((result_status, "F", "preliminary") for result_status in ("P", "")),
        *((result_status, "P", "final") for result_status in ("F", "C", "FINAL")),
        *(("", observation_status, "final") for observation_status in "CU"),
        ("X", "F", "retraction"),
        *(("C", observation_status, "retraction") for observation_status in "WDX"),
    ],
)
def test_statuses_determine_preliminary_final_or_retraction(result_status, observation_status, expected):
    content = parse_content(build_message_with_statuses(result_status, observation_status))
    assert (content.findings == FINDINGS) == (expected != "retraction")
    assert content.is_final == (expected == "final")
    assert content.is_retraction == (expected == "retraction")


@pytest.mark.parametrize("result_status", "OISN")
def test_pending_order_gives_no_dictation(result_status):
    assert parse_dictations(build_message_with_statuses(result_status, "P")) == []


def test_unknown_result_status_is_rejected():
    rejection = parse_content(build_message_with_statuses("Q", "P"))
    assert rejection.status is DictationStatus.UNREADABLE
    assert "OBR-25" in rejection.reason


@pytest.mark.parametrize(
    "obx_segments",
    [
        [build_obx(f11="F"), build_obx(IMPRESSION, "&IMP", f11="F")],
        [build_obx(f"{FINDINGS}~IMPRESSION: {IMPRESSION}", f11="F")],
        [build_obx(f"{FINDINGS}~Electronically signed by Dr Phantom", f11="F")],
        [build_obx(rf"\C2842\{FINDINGS}", f11="F")],
        [build_obx("^AP^PDF^Base64^AAAA", f2="ED", f11="F")],
    ],
)
def test_report_without_obr_25_is_final_if_obx_marked_f_has_more_than_findings(obx_segments):
    assert parse_content(build_oru_message(*obx_segments, order=build_obr(f25=""))).is_final


def test_final_report_is_accepted_in_any_text_format():
    assert parse_content(build_oru_message(build_obx("<p>No effusion.</p>"), order=build_obr(f25="F"))).is_final


def test_orc_cancels_only_the_following_order():
    message = build_message(build_msh(), build_pid(), "ORC|CA", build_obr(1), build_obr(2), build_obx())
    assert [content.is_retraction for _, content in parse_dictations(message)] == [True, False]


@pytest.mark.parametrize(
    ("obr_22", "expected_offset_s"),
    [("202405061300", -3600), ("20240506110000.5+0000", -3599.5), ("", 0), ("20241399", 0)],
)
def test_written_at_is_obr_22_in_timezone_of_msh_7(obr_22, expected_offset_s):
    header, sent_at = build_msh(f7="20240506140000+0200"), 1714996800
    content = parse_content(build_oru_message(header=header, order=build_obr(f22=obr_22)))
    assert content.written_at == sent_at + expected_offset_s


@pytest.mark.parametrize(
    ("result_status", "expected"), [("P", (False, False)), ("F", (True, False)), ("X", (False, True))]
)
def test_each_order_of_combined_report_has_text_status_and_time_of_last_order(result_status, expected):
    message = build_message(
        *(build_msh(), build_pid()),
        *("ORC|CN", build_obr(1, f25="I")),
        *("ORC|CN", build_obr(2, f25="")),
        *("ORC|RE", build_obr(3, f25=result_status, f22="202405060700+0000"), build_obx()),
        *("ORC|RE", build_obr(4), build_obx("Four.")),
    )
    dictations = parse_dictations(message)
    first, second, third, fourth = (content for _, content in dictations)
    assert [metadata.identifiers.accession_number[-1] for metadata, _ in dictations] == list("1234")
    assert first == second == third
    assert (first.is_final, first.is_retraction, first.written_at) == (*expected, 1714978800)
    assert (first.findings, fourth.findings) == ("" if first.is_retraction else FINDINGS, "Four.")


def test_combined_report_does_not_extend_to_another_patient():
    first_patient_segments = (build_pid(1), "ORC|CN", build_obr(1))
    message = build_message(build_msh(), *first_patient_segments, build_pid(2), "ORC|RE", build_obr(2), build_obx())
    assert [content.findings for _, content in parse_dictations(message)] == ["", FINDINGS]


@pytest.mark.parametrize(("own_segments", "expected"), [([], NEGATIVE_FINDING), ([build_obx()], BOTH_FINDINGS)])
def test_combined_orders_with_one_accession_number_give_each_text_once(own_segments, expected):
    last_order = ("ORC|RE", build_obr(), build_obx(NEGATIVE_FINDING))
    message = build_message(build_msh(), build_pid(), "ORC|CN", build_obr(), *own_segments, *last_order)
    assert parse_content(message).findings == expected


@pytest.mark.parametrize("msh_18", ["", "UNICODE UTF-8", "ASCII", "8859/1"])
@pytest.mark.parametrize("encoded_dash", [b"\x96", rb"\X96\ ".strip()])
def test_byte_that_is_invalid_in_character_set_is_read_as_windows_1252(msh_18, encoded_dash):
    message = build_oru_message(build_obx("Nodule of 3-4 mm."), header=build_msh(f18=msh_18))
    assert parse_content(message.replace(b"3-4", b"3" + encoded_dash + b"4")).findings == "Nodule of 3\u20134 mm."


def test_invalid_byte_does_not_change_valid_utf_8():
    message = build_oru_message(build_obx("Patient's 5 mm nodule."), patient=build_pid(f5="Müller"))
    ((metadata, content),) = parse_dictations(message.replace(b"'", b"\x92"))
    assert (metadata.identifiers.patient_name, content.findings) == ("Müller", "Patient\u2019s 5 mm nodule.")


def test_final_report_is_accepted_with_unsupported_escape_sequences():
    name = r"\M2442\;3ED\C2842\ "
    message = build_oru_message(build_obx(name), patient=build_pid(f5=name), order=build_obr(f25="F"))
    assert parse_content(message).is_final


def test_final_order_outranks_order_with_unknown_status():
    assert parse_content(build_oru_message(build_obx(), build_obr(f25="F"), order=build_obr(f25="Q"))).is_final


def test_laboratory_result_gives_no_dictation():
    assert parse_dictations(build_oru_message(order=build_obr(f24="MB", f25="F"))) == []


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        (["NTE|1||History: pneumonia.", f"NTE|2||FINDINGS: {FINDINGS}", f"NTE|3||IMPRESSION: {IMPRESSION}"], FINDINGS),
        (["NTE|1||Possible left pneumothorax, says the ward."], ""),
        ([f"NTE|1||FINDINGS: {IMPRESSION}", build_obx()], FINDINGS),
    ],
)
def test_notes_are_read_only_under_findings_heading_and_without_obx_text(segments, expected):
    assert parse_content(build_oru_message(*segments)).findings == expected


@pytest.mark.parametrize(
    ("obx", "released_digest"),
    [
        (build_obx(), "b61a6b64ac0aa828dfe5ac704b72379a72d15cec565005761a3c6d91eb31193a"),
        (build_obx("Effusion: yes|no"), "5aa1f9dbc854125d121c40d5b7b3a3649ce21dbef2208d9d81f36a938c4d88c0"),
        (build_obx(f18="SERVER7"), "0266b5b2f043e22ef865454c32035beccfe4023ef05ebf577dde1f337f8f78f3"),
    ],
    ids=["findings", "unreadable", "device"],
)
def test_digest_equals_that_of_released_version(obx, released_digest):
    """A message that is resent after an upgrade must still be recognised as a duplicate."""
    message = build_oru_message(obx, header=build_msh(f10="1"), patient=build_pid(f3="7^^^HERE", f5="Müller^Ann"))
    (dictation,) = parse_dictations(message)
    assert dictation.metadata.digest == released_digest


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 260), st.integers(0, 9), st.text("|^~\\&\r\nX0MSH+é", max_size=4)), max_size=5)
)
def test_corrupted_message_is_parsed_or_rejected_without_quoting_patient_data(edits):
    obx, order = build_obx(rf"{FINDINGS}\X0D\a", "&GDT"), build_obr(f22="202405061300+0100")
    message = bytearray(build_oru_message(obx, header=build_msh(f10="1"), order=order))
    for offset, length, replacement in edits:
        message[offset : offset + length] = replacement.encode()
    try:
        reasons = [content.reason for _, content in parse_dictations(bytes(message)) if isinstance(content, Rejection)]
    except MessageError as error:
        reasons = [str(error)]
    assert "hantom" not in str(reasons).lower()
