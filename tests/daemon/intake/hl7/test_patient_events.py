"""ADT merges and updates, and the matching of findings after them."""

from itertools import permutations

import pytest

from cxrd.config import Hl7Config
from cxrd.hl7.message import parse_header, parse_segments
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.adt_parser import parse_adt
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.queries import statistics, study_summary, worklist
from tests.daemon.intake.hl7.outcomes import build_timed_message, get_ack_code, get_draft, list_statuses
from tests.support.hl7 import FINDINGS, build_adt_message, build_message, build_msh, build_obx, build_pid
from tests.support.in_process_service import make_scored_film

FILM = make_scored_film()
OLD_ID = FILM.PatientID
SURVIVOR = build_pid(f3="SURVIVOR7", f5="Other^Person", f7="19550102", f8="F")
RENAMED = build_pid(f5="Other^Person", f7="19550102")
MERGE = build_adt_message("A40", SURVIVOR, f"MRG|{OLD_ID}")


def parse_changes(message, **settings):
    config = Hl7Config(**settings)
    return parse_adt(parse_segments(message, parse_header(message), config.character_set), config)


def get_identifiers(service):
    with service.database.transaction() as db:
        return worklist.get_row(db, 1).identifiers


def list_event_types(service):
    with service.database.transaction() as db:
        return [event.event_type.value for event in study_summary.list_study_events(db, 1)]


@pytest.mark.parametrize("event", ["A18", "A30", "A34", "A36", "A39", "A40", "A46", "A47"])
def test_merge_event_replaces_mrg_1_with_pid_3(event):
    (change,) = parse_changes(build_adt_message(event, SURVIVOR, f"MRG|{OLD_ID}"))
    assert change.prior.patient_id == OLD_ID
    assert (change.patient.patient_id, change.patient.patient_name, change.sex) == ("SURVIVOR7", "Other^Person", "F")


@pytest.mark.parametrize(
    ("segments", "settings", "expected"),
    [
        (["PID|||2^^^A^MR", "MRG|1"], {}, [("1", "A", "2")]),
        (["PID|||2^^^A^MR", "MRG|1^^^B^MR"], {}, [("1", "B", "2")]),
        (["PID|||2^^^A^MR", "MRG|1^^^A^MR~3^^^A^MR~9^^^A^AN"], {}, [("1", "A", "2"), ("3", "A", "2")]),
        (["PID|||2^^^A", "MRG|1", "PV1|1", "PID|||4^^^A", "MRG|3"], {}, [("1", "A", "2"), ("3", "A", "4")]),
        (["PID|||2^^^A~8^^^B", "MRG|1^^^A~7^^^B"], {"assigning_authority": "B"}, [("7", "B", "8")]),
        (["PID|||2^^^A", "MRG|1^^^A"], {"assigning_authority": "B"}, []),
        (["PID|||2^^^A", "MRG|2^^^A"], {}, []),
        (["PID|||2^^^A^MR", "MRG|9^^^A^AN"], {}, []),
        (["PID||6|2", "MRG||||5"], {}, []),
    ],
)
def test_merged_identifiers_are_selected_like_those_of_reports(segments, settings, expected):
    changes = [change for change in parse_changes(build_adt_message("A40", *segments), **settings) if change.prior]
    actual = [
        (change.prior.patient_id, *change.prior.issuers.values(), change.patient.patient_id) for change in changes
    ]
    assert actual == expected


@pytest.mark.parametrize(
    ("evn", "expected_offset_s"),
    [("EVN|A08|202405061300||||202405061200", -7200), ("EVN|A08|202405061300", -3600), ("EVN|A08", 0)],
)
def test_event_time_is_evn_6_then_evn_2_then_msh_7(evn, expected_offset_s):
    (change,) = parse_changes(build_message(build_msh(f9="ADT", f7="20240506140000+0200"), evn, RENAMED))
    assert change.occurred_at == 1714996800 + expected_offset_s


def test_name_in_unknown_character_set_does_not_replace_that_of_film():
    (change,) = parse_changes(build_adt_message("A08", build_pid(f5="Иванов^Иван"), encoding="cp1251"))
    assert (change.patient.patient_name, change.patient.birth_date) == ("", "19700304")


@pytest.mark.parametrize(
    "inputs",
    [
        *permutations([FILM, MERGE, build_timed_message(1, patient=SURVIVOR)]),
        *permutations([FILM, MERGE, build_timed_message(1)]),
        *permutations([FILM, build_adt_message("A08", RENAMED), build_timed_message(1, patient=RENAMED)]),
        *permutations([FILM, build_adt_message("A31", RENAMED), build_timed_message(1)]),
    ],
)
def test_findings_under_old_or_new_identity_match_in_any_order(service, send_message, inputs):
    for item in inputs:
        if item is FILM:
            service.receive_objects(FILM)
        else:
            assert get_ack_code(send_message(item)) == "AA"

    assert (get_draft(service).impression, list_statuses(service)) == (FINDINGS, ["USED"])
    identifiers = get_identifiers(service)
    expected_id = "SURVIVOR7" if MERGE in inputs else OLD_ID
    assert (identifiers.patient_id, identifiers.patient_name) == (expected_id, "Other^Person")


def test_merge_is_audited_once_even_if_resent(service, send_message):
    service.receive_objects(FILM)
    send_message(MERGE)
    send_message(MERGE)

    assert list_event_types(service).count("merged") == 1


def test_retraction_under_surviving_id_applies_to_findings_under_old_id(service, send_message):
    service.receive_objects(FILM)
    for message in (build_timed_message(1), MERGE, build_timed_message(2, build_obx(f11="W"), patient=SURVIVOR)):
        send_message(message)

    assert list_statuses(service) == ["RETRACTED", "RETRACTION"]


def test_findings_of_third_person_are_still_held_after_update(service, send_message):
    service.receive_objects(FILM)
    send_message(build_adt_message("A08", RENAMED))
    send_message(build_timed_message(1, patient=build_pid(f5="Third^Individual")))

    assert list_statuses(service) == ["DEMOGRAPHICS_CONFLICT"]


def test_older_update_does_not_undo_newer_one(service, send_message):
    service.receive_objects(FILM)
    send_message(build_adt_message("A08", RENAMED, f7="202405061000"))
    send_message(build_adt_message("A08", build_pid(f5="Older^Name"), f7="202405060900"))

    assert get_identifiers(service).patient_name == "Other^Person"


@pytest.mark.parametrize(
    ("message", "settings", "expected_reason"),
    [
        (build_adt_message("A40", SURVIVOR), {}, "MRG-1 has no"),
        (build_adt_message("A40", build_pid(f3="1~2"), f"MRG|{OLD_ID}"), {}, "no single patient ID"),
        (build_adt_message("A40", "PID|||2^^^A", f"MRG|{OLD_ID}^^^B~1^^^A"), {}, "no single patient ID"),
        (MERGE, {"applications": ["SCRIBE"]}, "`applications`"),
    ],
)
def test_merge_that_cannot_be_applied_is_listed(service, send_message, message, settings, expected_reason):
    service.receive_objects(FILM)

    assert get_ack_code(send_message(message, **settings)) == "AA"

    assert get_identifiers(service).patient_id == OLD_ID
    with service.database.transaction() as db:
        (listed,) = statistics.list_unmatched_dictations(db)
    assert expected_reason in listed.reason


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (build_adt_message("A40", SURVIVOR, f"MRG|{OLD_ID}", f11="T"), {}),
        (build_adt_message("A08", RENAMED), {"applications": ["SCRIBE"]}),
        (build_adt_message("A42", SURVIVOR, f"MRG|{OLD_ID}"), {}),
    ],
    ids=["training", "unlisted application", "visit merge"],
)
def test_other_adt_message_changes_nothing(service, send_message, message, settings):
    service.receive_objects(FILM)
    expected = get_identifiers(service)

    assert get_ack_code(send_message(message, **settings)) == "AA"

    assert get_identifiers(service) == expected


def test_merge_is_not_acknowledged_unless_stored(service, send_message):
    service.start(min_free_mb=10**12)

    ack = send_message(MERGE)

    assert (get_ack_code(ack), ack["ERR.3.1.1"]) == ("AR", "207")


def build_change(event, authority, name="Other^Person", birth_date="19550102"):
    """Return an A08 or A40 for the film's ID under `authority`, and the PID that it leads to."""
    pid = build_pid(f3=f"{'SURVIVOR7' if event == 'A40' else OLD_ID}^^^{authority}", f5=name, f7=birth_date)
    return build_adt_message(event, pid, *([f"MRG|{OLD_ID}^^^{authority}"] if event == "A40" else [])), pid


@pytest.fixture
def receive_in_order(service, send_message):
    def receive_inputs(inputs, order, **settings):
        for item in (inputs[index] for index in order):
            if isinstance(item, bytes):
                send_message(item, **settings)
            else:
                service.receive_objects(item)
        identifiers = get_identifiers(service)
        return identifiers.patient_id, identifiers.patient_name, identifiers.birth_date

    return receive_inputs


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("event", ["A08", "A40"])
def test_change_at_other_hospital_does_not_reach_patient_with_same_id(service, receive_in_order, event, order):
    message, _ = build_change(event, "SOUTH", name="Phantom^Relative")

    patient = receive_in_order([FILM, message, build_timed_message(1)], order)

    assert patient == (OLD_ID, FILM.PatientName, FILM.PatientBirthDate)
    assert list_statuses(service) == ["USED"]
    assert ("not applied" in (service.get_summary().alert or "")) == (order.index(0) < order.index(1))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
@pytest.mark.parametrize("event", ["A08", "A40"])
@pytest.mark.parametrize(
    ("name", "birth_date", "film", "settings"),
    [
        ("Other^Person", FILM.PatientBirthDate, FILM, {}),
        ("PHANTOM^NUMBER1^M", "19550102", FILM, {}),
        ("Other^Person", "19550102", make_scored_film(IssuerOfPatientID="NORTH"), {}),
        ("Other^Person", "19550102", FILM, {"assigning_authority": "NORTH"}),
    ],
    ids=["birth date", "name", "issuer", "assigning_authority"],
)
def test_change_applies_when_evidence_confirms_patient(
    receive_in_order, event, order, name, birth_date, film, settings
):
    message, _ = build_change(event, "NORTH", name, birth_date)

    patient = receive_in_order([film, message], order, **settings)

    assert patient == ("SURVIVOR7" if event == "A40" else OLD_ID, name, birth_date)


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("event", ["A08", "A40"])
def test_findings_with_accession_number_of_study_confirm_change(service, receive_in_order, event, order):
    message, pid = build_change(event, "NORTH")

    patient = receive_in_order([FILM, message, build_timed_message(1, patient=pid)], order)

    assert patient == ("SURVIVOR7" if event == "A40" else OLD_ID, "Other^Person", "19550102")
    assert (list_statuses(service), service.get_summary().alert) == (["USED"], None)


def test_id_without_authority_needs_evidence_on_feed_of_several_facilities(service):
    service.receive_objects(FILM)
    handler = Hl7MessageHandler(Hl7Config(), service.ingestor)

    for message in (build_adt_message("A01", build_pid(2)), build_adt_message("A08", RENAMED, f4="SOUTH")):
        handler.handle_frame(MllpFrame(message, True), Sender("HL7"))

    assert get_identifiers(service).patient_name == FILM.PatientName
