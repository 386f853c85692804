"""Compares the network tables of docs/conformance.md with cxrd's behaviour. A row missing from either side fails."""

import inspect
import re
import subprocess
from contextlib import ExitStack, closing
from importlib.metadata import version

import pytest
from pydicom import dcmread, uid
from pydicom._uid_dict import UID_dictionary
from pynetdicom import _config, build_context, evt, sop_class

from cxrd.config import Config, DicomArchive, DicomDestination, ListenerConfig
from cxrd.delivery.dicom.storage_scu import classify_status, store_reports
from cxrd.delivery.transport import DeliveryAction
from cxrd.implementation import RETRIEVAL_MESSAGE_ID
from cxrd.intake import store_request
from cxrd.intake.dicom.association import AssociationRejection
from cxrd.intake.retrieval.clients import create_client
from cxrd.reports import ReportKind, build_report
from cxrd.storage.database.studies import StoredReport
from tests.daemon.reports.cases import PIXELS, build_report_dataset, make_analysis, make_header
from tests.support.archives import FakeArchive, build_archive
from tests.support.dicom_peers import build_destination, capture_store_pdus, open_association, send_instances
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.manual import read_page, read_section, read_table, split_cell
from tests.support.processes import TIMEOUT_S
from tests.support.requirements import require_program
from tests.support.storage_scp import A_ASSOCIATE_RJ, connect_socket, exchange_pdu, run_storage_scp

PAGE = "conformance.md"
CR_CLASS = uid.ComputedRadiographyImageStorage
PRIVATE_CLASS = "1.3.12.2.1107.5.9.1"
LISTENER = {"senders": [{"ae_title": "MODALITY"}], "max_associations": 2, "max_pdu_bytes": 54321}
MAX_CONTEXTS = 128
# Results of a presentation context, PS3.8 9.3.3.2
ACCEPTANCE, ABSTRACT_SYNTAX_NOT_SUPPORTED, TRANSFER_SYNTAXES_NOT_SUPPORTED = 0, 3, 4


def list_known_uids(uid_type):
    """Return every UID of `uid_type` that pydicom knows, including retired ones."""
    return {value for value, (_, entry_type, *_) in UID_dictionary.items() if uid_type in entry_type}


def list_all_classes():
    pynetdicom_classes = {value for value in vars(sop_class).values() if isinstance(value, sop_class.SOPClass)}
    return {*list_known_uids("SOP Class"), *pynetdicom_classes, f"{CR_CLASS}.999", PRIVATE_CLASS}


def read_documented_uses():
    """Return the documented use of each accepted SOP class."""
    rows = read_table(PAGE, "Classes that are stored and skipped")
    (storage_root,), excluded_suffixes, extra_classes, (dicom_root,) = (
        re.findall(r"\d[\d.]+", cell) for _, cell in rows
    )
    skipped = {
        value for value in list_all_classes() if value.startswith(storage_root) or not value.startswith(dicom_root)
    }
    skipped -= {storage_root + suffix for suffix in excluded_suffixes}
    skipped |= set(extra_classes)
    used = {class_uid: use for _, class_uid, use in read_table(PAGE, "SOP classes as SCP")}
    return dict.fromkeys(skipped, "Skipped") | used


def negotiate_contexts(port, proposals):
    """Return the negotiated context for each proposal: a pair of a SOP class and its transfer syntaxes."""
    results = []
    for start in range(0, len(proposals), MAX_CONTEXTS):
        contexts = [build_context(*proposal) for proposal in proposals[start : start + MAX_CONTEXTS]]
        with open_association(port, contexts=contexts) as association:
            negotiated = association.accepted_contexts + association.rejected_contexts
        results += sorted(negotiated, key=lambda context: context.context_id)
    assert len(results) == len(proposals)
    return results


@pytest.fixture
def scp_port(database):
    with run_storage_scp(database, max_object_mb=1, **LISTENER) as port:
        yield port


@pytest.fixture
def pacs(start_pacs):
    return start_pacs(sop_classes=[kind.sop_class_uid for kind in ReportKind])


@pytest.fixture
def requestor(pacs):
    """cxrd's side of an association that delivers a report of each kind, as the PACS sees it."""
    reports = [build_report(kind, make_analysis(), make_header(), pixels=PIXELS) for kind in ReportKind]
    stored_reports = [
        StoredReport(report.kind, report.sop_class_uid, report.sop_instance_uid, report.data) for report in reports
    ]
    requestors = []
    pacs._entity._servers[0].bind(evt.EVT_REQUESTED, lambda event: requestors.append(event.assoc.requestor))
    results = store_reports("CXRD", DicomDestination(**build_destination(pacs.port)), None, stored_reports)
    assert {result.action for result in results} == {DeliveryAction.ACCEPT}
    assert len(requestors) == 1
    return requestors[0]


@pytest.fixture
def acceptor(database):
    """cxrd's side of an association that stores one film, as the modality sees it."""
    with run_storage_scp(database, **LISTENER) as port:
        assert send_instances(port, make_chest_film()) == [0]
        with open_association(port) as association:
            return association.acceptor


@pytest.mark.slow
def test_scp_accepts_exactly_documented_classes(scp_port):
    unsupported = {value for _, examples, _ in read_table(PAGE, "Not supported") for value in split_cell(examples)}
    supported = set(read_documented_uses())
    classes = sorted(list_all_classes() | supported | unsupported)
    contexts = negotiate_contexts(scp_port, [(class_uid, uid.ImplicitVRLittleEndian) for class_uid in classes])
    actual = {class_uid: context.result for class_uid, context in zip(classes, contexts, strict=True)}
    assert actual == dict.fromkeys(classes, ABSTRACT_SYNTAX_NOT_SUPPORTED) | dict.fromkeys(supported, ACCEPTANCE)
    assert not unsupported & supported


def test_daemon_uses_each_class_as_documented(start_daemon, tmp_path):
    daemon, expected_uses = start_daemon(), read_documented_uses()
    classes = sorted(set(expected_uses) - {sop_class.Verification})
    pixels = make_chest_pixels(size=128)
    paths = [
        save_dataset(make_chest_film(pixels=pixels, SOPClassUID=class_uid), tmp_path / "sent" / class_uid)
        for class_uid in classes
    ]
    with open_association(daemon.port) as association:
        assert association.send_c_echo().Status == 0
    command = [require_program("dcmsend"), "--no-uid-checks", "--call", "CXRD", "127.0.0.1", str(daemon.port), *paths]
    subprocess.run(command, check=True, timeout=TIMEOUT_S)

    actual_uses = {sop_class.Verification: "Answered"}
    received = daemon.wait_for_log(r"(film|dictation) (\d+) .*received", len(paths))
    for class_uid, (object_type, object_id) in zip(classes, received, strict=True):
        if object_type == "dictation":
            actual_uses[class_uid] = "Read for findings"
        else:
            outcome = daemon.wait_for_log(rf"film {object_id} (scored|skipped|failed)")[0]
            actual_uses[class_uid] = {"scored": "Analysed", "skipped": "Skipped"}[outcome]
    # The object that was sent under this class is no rejection note.
    assert expected_uses[uid.KeyObjectSelectionDocumentStorage] == "Read if a rejection note"
    assert actual_uses == expected_uses | {uid.KeyObjectSelectionDocumentStorage: "Skipped"}


@pytest.mark.parametrize(
    "heading",
    [
        "SOP classes as SCP",
        "SOP classes as SCU",
        "Query/Retrieve",
        "Transfer syntaxes accepted",
        "Transfer syntaxes proposed",
    ],
)
def test_documented_names_match_their_uids(heading):
    for name, value, *_ in read_table(PAGE, heading):
        assert name == uid.UID(value).name


def test_scp_accepts_only_documented_transfer_syntaxes_in_documented_order(scp_port):
    documented = [syntax for _, syntax in read_table(PAGE, "Transfer syntaxes accepted")]
    undocumented = sorted(list_known_uids("Transfer Syntax") - set(documented))
    # Each proposal omits one more of the preferred syntaxes, and lists the best remaining one last.
    proposals = [undocumented + documented[start:][::-1] for start in range(len(documented) + 1)]
    *accepted, rejected = negotiate_contexts(scp_port, [(CR_CLASS, syntaxes) for syntaxes in proposals])
    assert [context.result for context in accepted] == [ACCEPTANCE] * len(documented)
    assert [context.transfer_syntax for context in accepted] == [[syntax] for syntax in documented]
    assert rejected.result == TRANSFER_SYNTAXES_NOT_SUPPORTED


def test_scu_proposes_and_sends_documented_classes_and_syntaxes(requestor, pacs):
    kind_by_class = {class_uid: kind for _, class_uid, kind in read_table(PAGE, "SOP classes as SCU")}
    syntaxes = [syntax for _, syntax in read_table(PAGE, "Transfer syntaxes proposed")]
    proposed = [(context.abstract_syntax, *context.transfer_syntax) for context in requestor.requested_contexts]
    assert sorted(proposed) == sorted((class_uid, syntax) for class_uid in kind_by_class for syntax in syntaxes)
    assert {report.SOPClassUID: kind for report, kind in zip(pacs.stored, ReportKind, strict=True)} == kind_by_class
    assert {report.file_meta.TransferSyntaxUID for report in pacs.stored} == {syntaxes[0]}


def test_retrieval_proposes_documented_classes_syntaxes_and_roles():
    with closing(FakeArchive([])) as archive:
        for method in ("c-get", "c-move"):
            config = Config(bundle="bundle", state_dir="state", archives=[build_archive(archive.port, method=method)])
            with closing(create_client(config, *config.archives)) as client:
                client.connect()
    get_requestor, move_requestor = archive.requestors
    model_by_operation = {name.split()[-1]: model for name, model in read_table(PAGE, "Query/Retrieve")}
    (storage_root,) = re.findall(r"`([\d.]+\.)`", read_section(PAGE, "Classes proposed for C-GET"))
    storage_contexts = [
        (storage_root + suffix, syntax)
        for syntax_table, suffixes in read_table(PAGE, "Classes proposed for C-GET")
        for suffix in split_cell(suffixes)
        for _, syntax in read_table(PAGE, f"Transfer syntaxes {syntax_table.lower()}")
    ]

    for requestor, operation, expected in [(get_requestor, "GET", storage_contexts), (move_requestor, "MOVE", [])]:
        proposed = [(context.abstract_syntax, *context.transfer_syntax) for context in requestor.requested_contexts]
        assert [context[0] for context in proposed[:2]] == [model_by_operation["FIND"], model_by_operation[operation]]
        assert sorted(proposed[2:]) == sorted(expected)
        roles = {class_uid: (role.scu_role, role.scp_role) for class_uid, role in requestor.role_selection.items()}
        assert roles == {class_uid: (False, True) for class_uid, _ in expected}
        assert requestor.maximum_length == 1 << 20


def test_association_policies_are_as_documented(acceptor, requestor):
    policies = {policy: cells for policy, *cells in read_table(PAGE, "Association policies")}
    context_names = [side.primitive.application_context_name for side in (acceptor, requestor)]
    assert [cell.partition(";")[0] for cell in policies["Application context name"]] == context_names
    config_key, requestor_pdu_bytes = policies["Largest PDU received"]
    assert acceptor.maximum_length == LISTENER[config_key]
    assert requestor.maximum_length == int(requestor_pdu_bytes)
    assert policies["Outstanding operations"] == ["One", "One"]
    for side in (acceptor, requestor):
        assert side.asynchronous_operations == (1, 1)
        assert side.extended_negotiation == []


def test_statement_names_only_existing_configuration_keys():
    keys = {
        *Config.model_fields,
        *ListenerConfig.model_fields,
        *DicomDestination.model_fields,
        *DicomArchive.model_fields,
    }
    assert set(re.findall(r"`([a-z]+_[a-z_]*[a-z])`", read_page(PAGE))) - keys == set()


def test_implementation_identification_is_as_documented(database, acceptor, requestor):
    (_, class_uid), (_, name_description) = read_table(PAGE, "Implementation identification")
    expected = (class_uid, name_description.replace(" and its version", version("cxrd"))[:16])
    (spooled_path,) = database.directory.glob("spool/*.dcm")
    for file_meta in (dcmread(spooled_path).file_meta, build_report_dataset().file_meta):
        assert (file_meta.ImplementationClassUID, file_meta.ImplementationVersionName) == expected
    for side in (acceptor, requestor):
        assert (side.implementation_class_uid, side.implementation_version_name) == expected


def test_association_rejections_are_as_documented(scp_port):
    def get_rejection(request):
        """Return the result, source and reason of the A-ASSOCIATE-RJ."""
        with connect_socket(scp_port) as connection:
            response = exchange_pdu(connection, request)
        assert response[0] == A_ASSOCIATE_RJ
        return tuple(response[7:10])

    request = capture_store_pdus(scp_port, make_chest_film())[0]
    actual_by_cause = {
        "protocol version": get_rejection(request[:6] + b"\0\2" + request[8:]),
        "[[listener.senders]]": get_rejection(request.replace(b"MODALITY", b"modality")),
        "another title": get_rejection(request.replace(b"CXRD", b"ELSE")),
    }
    with ExitStack() as stack:
        for _ in range(LISTENER["max_associations"]):
            assert stack.enter_context(open_association(scp_port)).is_established
        actual_by_cause["max_associations"] = get_rejection(request)

    documented = {
        condition: tuple(int(cell[0]) for cell in cells) for *cells, condition in read_table(PAGE, "Rejections")
    }
    expected_by_cause = {
        cause: codes for condition, codes in documented.items() for cause in actual_by_cause if cause in condition
    }
    assert actual_by_cause == expected_by_cause
    implemented = {rejection.value for rejection in AssociationRejection} | {actual_by_cause["protocol version"]}
    assert set(documented.values()) == implemented


def test_sent_statuses_are_as_documented(scp_port, tmp_path, monkeypatch):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends a file without parsing it
    path = tmp_path / "film"
    valid = save_dataset(make_chest_film(), path).read_bytes()
    content_by_cause = {
        "on disk": valid,
        "duplicate": valid,
        "max_object_mb": save_dataset(make_chest_film(pixels=make_chest_pixels(size=800)), path).read_bytes(),
        "not of the SOP class": uid.CTImageStorage.encode().join(valid.rsplit(CR_CLASS.encode(), 1)),
        "cannot be read": valid[: valid.index(b"Phantom^") + 3],
    }
    actual_by_cause = {}
    with open_association(scp_port) as association:
        for cause, content in content_by_cause.items():
            path.write_bytes(content)
            actual_by_cause[cause] = f"{association.send_c_store(path).Status:04X}"
        path.write_bytes(valid)
        response = association.send_c_store(path, originator_aet="CXRD", originator_id=RETRIEVAL_MESSAGE_ID)
        actual_by_cause["Move Originator"] = f"{response.Status:04X}"
        assert association.send_c_store(path, originator_aet="CXRD", originator_id=1).Status == 0

    documented = dict(read_table(PAGE, "Statuses sent"))
    expected_by_cause = {
        cause: status for status, condition in documented.items() for cause in actual_by_cause if cause in condition
    }
    assert actual_by_cause == expected_by_cause
    implemented = set(re.findall(r"0x([0-9A-F]{4})\b", inspect.getsource(store_request)))
    assert set(documented) == set(actual_by_cause.values()) == implemented


@pytest.mark.slow
def test_every_received_status_is_handled_as_documented():
    action_by_description = {
        "Counts the report as delivered": DeliveryAction.ACCEPT,
        "Tries again, without limit": DeliveryAction.RETRY,
        "Tries three times, then parks the report": DeliveryAction.RETRY_LIMITED,
        "Parks the report": DeliveryAction.DEAD_LETTER,
        "Parks that report and sends the others": DeliveryAction.DEAD_LETTER,
    }
    documented = {
        response: action_by_description[description]
        for responses, description in read_table(PAGE, "Statuses received")
        for response in split_cell(responses)
    }
    for status in range(0x10000):
        digits = f"{status:04X}"
        patterns = (digits, f"{digits[:2]}xx", f"{digits[0]}xxx", "any other status")
        expected_action = next(documented[pattern] for pattern in patterns if pattern in documented)
        assert classify_status(status).action is expected_action, digits
    assert classify_status(None).action is documented["nothing"] is documented["an abort"]
    assert set(documented.values()) == set(DeliveryAction)
