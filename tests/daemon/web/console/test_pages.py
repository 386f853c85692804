"""What the study and health pages show for each state of a study."""

import re
from dataclasses import replace

import pytest

from cxrd.config import Hl7Config, HttpConfig
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.storage.database import dictations
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd.storage.database.outbox import DeliveryState
from cxrd_models.results import PRIMARY_FINDING, Score
from tests.daemon.reports.cases import make_analysis, make_analysis_from_findings, make_dataset, make_localised_analysis
from tests.support.console_client import ConsoleClient
from tests.support.dictations import make_text_sr
from tests.support.hl7 import build_msh, build_obr, build_obx, build_oru_message
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film


def test_study_shows_positive_secondary_finding_and_disagreement(service, console):
    scores = {PRIMARY_FINDING: Score(0.1, 0.5, calibrated=False), "Pleural Effusion": Score(0.8, 0.5, calibrated=True)}
    analysis = replace(make_analysis(), scores=scores, provenance=service.worker.start())
    service.worker.analyse_film = lambda path: analysis
    service.worker.draft_impression = lambda job: replace(job.analysis, draft=make_analysis_from_findings().draft)
    service.receive_objects(make_scored_film(1), make_text_sr("No effusion.", make_scored_film(1)))

    assert re.search("Pleural effusion: present .* findings disagree", console.get_text("/"))
    page_text = console.get_text("/console/studies/1")
    assert "Pleural effusion: present Score 0.8000" in page_text
    assert "Disagreement. They disagree. No pneumonia. A word is masked." in page_text


def test_study_page_shows_regions_and_labels_each_finding_separately(service, console):
    analysis = replace(make_localised_analysis(), provenance=service.worker.start())
    service.worker.analyse_film = lambda path: analysis
    service.receive_objects(make_scored_film(1))
    boxes = re.findall(
        r'<rect x="(.*?)%" y="(.*?)%" width="(.*?)%" height="(.*?)%"/>', console.get("/console/studies/1").text
    )
    assert [tuple(float(value) / 100 for value in box) for box in boxes] == [
        region.box for regions in analysis.drawable_regions.values() for region in regions
    ]
    assert "Location: right lower zone; upper zone (side uncertain)" in console.get_text("/console/studies/1")

    submit_effusion_label = console.load_label_form(1, "label-form-pleural-effusion")
    submit_effusion_label("disagree")
    console.submit_label(1, "agree")
    assert set(re.findall("reader: (no pleural effusion|pneumonia)", console.get_text("/"))) == {
        "no pleural effusion",
        "pneumonia",
    }
    assert submit_effusion_label("agree", finding="Gout").status_code == 404
    submit_effusion_label("withdraw")
    assert re.findall("reader: (no pleural effusion|pneumonia)", console.get_text("/")) == ["pneumonia"]


def test_study_page_shows_score_revisions_and_deliveries(service, console):
    service.receive_objects(make_scored_film(1, score=20))
    service.deliver_reports()
    service.receive_objects(make_scored_film(1, score=90), make_text_sr("Dense consolidation.", make_scored_film(1)))
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)

    page_text = console.get_text("/console/studies/1")
    for expected_text in (
        "Pneumonia: present AI result on film 2 Score 0.9000 is at or above the threshold 0.5000.",
        "uncalibrated and is not a probability",
        "Not assessed: any other finding.",
        "revision 2, from the dictated findings, sent by",
        "Dense consolidation. AI draft, not reviewed.",
        "text report for pacs: parked",
        "text report for pacs: delivered",
    ):
        assert expected_text in page_text
    assert "The study's result rests on film 2" in console.get_text("/console/studies/1?film=1")
    revision_text = console.get_text("/console/studies/1/revisions/1")
    assert "A later revision has replaced this one" in revision_text
    assert "Findings Pneumonia: absent. Score 0.2000 is below the threshold 0.5000." in revision_text


def test_study_page_puts_final_report_first_and_keeps_only_score_after_purge(service, console):
    service.receive_objects(make_scored_film(1, score=90))
    service.deliver_reports()
    service.receive_objects(make_text_sr("The lungs are clear.", make_scored_film(1), impression="Normal.", final=True))
    page_text = console.get_text("/console/studies/1")
    assert re.search("The lungs are clear. .*Normal. The draft that came before it A draft.", page_text)
    assert "Draft from your findings" not in page_text

    service.run_retention(days=31)
    page_text = console.get_text("/console/studies/1")
    for retained_text in ("Retention has removed", "Score 0.9000", "has a final report", "for pacs: delivered"):
        assert retained_text in page_text
    for purged_text in ("Phantom", "1970", "Female", "clear", "A draft", "Agree:"):
        assert purged_text not in page_text
    assert console.list_worklist_rows() == [("Pneumonia: present", 1)]
    for path in ("1/revisions/1", "1?film=2", "2"):
        assert console.get(f"/console/studies/{path}").status_code == 404


def test_study_page_names_sender_of_unsigned_text_and_shows_text_of_final_oru(service, console):
    def receive_oru(*segments, **options):
        frame = MllpFrame(build_oru_message(*segments, **options), is_complete=True)
        Hl7MessageHandler(Hl7Config(), service.ingestor).handle_frame(frame, Sender("RIS"))
        service.run_until_idle()

    service.receive_objects(make_scored_film(1))
    receive_oru(header=build_msh(f3="VENDOR"))
    page_text = console.get_text("/console/studies/1")
    assert "from text sent by VENDOR, which names no author" in page_text
    assert "Sent by VENDOR, with no author named." in page_text
    assert "dictated" not in page_text.lower()

    receive_oru(build_obx("FINDINGS: The lungs are clear.", f11="F"), order=build_obr(f25="F"))
    assert re.search("Final report .* The lungs are clear.", console.get_text("/console/studies/1"))


def test_retracted_final_report_is_not_shown_as_final(service, console):
    final_report = make_text_sr("The lungs are clear.", make_scored_film(1), final=True)
    service.receive_objects(make_scored_film(1, score=90), final_report)
    metadata = InstanceMetadata("retraction", identifiers=PatientStudyIdentifiers("PHANTOM0001", "ACC000001"))
    retraction = DictationContent("", is_final=False, written_at=2e9, is_retraction=True)
    with service.database.transaction() as db:
        dictations.insert_dictation(db, metadata, retraction, Sender("RIS"))
    assert "final report" in console.get_text("/")

    service.run_until_idle()
    assert "final report" not in console.get_text("/")
    page_text = console.get_text("/console/studies/1")
    assert "Final report" not in page_text
    assert "says that it was sent in error FINDINGS: The lungs are clear." in page_text


def test_study_page_shows_sex_study_date_and_views(service, console):
    service.receive_objects(*(make_scored_film(1, ViewPosition=view) for view in ("PA", "LL", None)))
    service.receive_objects(make_scored_film(2, StudyDate=None, PatientSex=None))

    page_text = console.get_text("/console/studies/1")
    assert "SexFemale AccessionACC000001 Study date2024-05-06" in page_text
    assert re.search("PA film 1, pneumonia absent .*Left lateral film 2, .*Unnamed view film 3", page_text)
    assert "1970-03-04 AccessionACC000002 Study dateno date" in console.get_text("/console/studies/2")

    service.ingestor.update_patient(PatientStudyIdentifiers("PHANTOM0001", ""), Sender("RIS"), 2e9, sex="M")
    assert "SexMale" in console.get_text("/console/studies/1")


@pytest.mark.parametrize(
    ("attributes", "expected_name"),
    [
        ({"ViewCodeSequence": [make_dataset(CodeMeaning="antero-posterior")]}, "AP"),
        ({"SeriesDescription": "Chest lat"}, "Lateral"),
        ({"SeriesDescription": "Chest PA and LAT"}, "Unnamed view"),
    ],
)
def test_tab_names_the_view_without_view_position(service, console, attributes, expected_name):
    service.receive_objects(make_scored_film(1, ViewPosition=None, **attributes))
    assert f"<b><bdi>{expected_name}</bdi></b>" in console.get("/console/studies/1").text


def test_study_page_lists_other_studies_of_the_same_patient_only(service, console):
    patient = {"PatientID": "P7", "IssuerOfPatientID": "NORTH", "PatientName": "Ames^Ida"}
    service.receive_objects(
        make_scored_film(1, score=30, StudyDate="20230101", **patient),
        make_scored_film(2, score=90, StudyDate="20210101", **patient),
        make_scored_film(3, score=10, StudyDate="20220101", **patient | {"PatientName": "Other^Person"}),
        make_scored_film(4, score=40, StudyDate="20240101", **patient),
        make_scored_film(5, score=77, StudyDate="20200101", **patient | {"IssuerOfPatientID": "SOUTH"}),
        *(make_scored_film(study, PatientID="UNKNOWN", StudyDate=f"200{study}0101") for study in (6, 7)),
    )
    assert (
        "scores 2022-01-01 Pneumonia: absent Another name or birth date 0.1000 2021-01-01 Pneumonia: present 0.9000 "
        "Later studies 2024-01-01 Pneumonia: absent 0.4000 Draft impression"
    ) in console.get_text("/console/studies/1")
    assert "None was sent to cxrd" in console.get_text("/console/studies/5")
    assert "could belong to several people" in console.get_text("/console/studies/7")


def test_pacs_link_has_encoded_identifiers_and_is_omitted_without_them(service):
    service.start(http={"viewer_url": "https://pacs.example/v?uid={study_instance_uid}&a={accession_number}"})
    service.receive_objects(make_scored_film(1, AccessionNumber='A&b="#/1'), make_scored_film(2, AccessionNumber="NA"))
    console = ConsoleClient(service.config, service.database)

    assert 'href="https://pacs.example/v?uid=1.2.1&amp;a=A%26b%3D%22%23%2F1"' in console.get("/console/studies/1").text
    assert "Open in PACS" not in console.get_text("/console/studies/2")


@pytest.mark.parametrize(
    "viewer_url",
    [
        "javascript://x/{patient_id}",
        "pacs.example/{patient_id}",
        "https://{patient_id}/view",
        "https://user:secret@pacs.example/{patient_id}",
        "https://pacs.example/view",
        "https://pacs.example/{patient_id}/{name}",
    ],
)
def test_invalid_viewer_url_is_rejected(viewer_url):
    with pytest.raises(ValueError, match="viewer_url"):
        HttpConfig(viewer_url=viewer_url)


def test_no_page_shows_report_kind_codes_model_names_or_digests(service, console):
    service.start(destinations=[{"reports": ["tid1500", "tid2000", "gsps"], "not_analysed": "all"}])
    service.worker.bundle_id = "0123456789abcdef" * 4
    service.receive_objects(make_scored_film(1, score=90), make_scored_film(2, ViewPosition="LL"))
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)

    for path in ("/", "/console/health", "/console/studies/1", "/console/studies/1/revisions/1", "/console/studies/2"):
        assert re.findall(r"tid\d+|gsps|acme/|[0-9a-f]{20}", console.get_text(path)) == [], path
    assert "AI model: starter, version 0123456789ab." in console.get_text("/console/studies/1")


@pytest.mark.parametrize(
    ("sr_attributes", "expected_attributes"),
    [
        ({"PatientID": "OTHER"}, "patient ID"),
        ({"AccessionNumber": "OTHER"}, "accession number"),
        ({"PatientID": "OTHER", "AccessionNumber": "OTHER"}, "patient ID and accession number"),
        ({"IssuerOfPatientID": "SOUTH"}, "issuer of the patient ID"),
        ({"PatientName": "Other^Person"}, "patient name"),
        ({"PatientBirthDate": "19800101"}, "birth date"),
    ],
)
def test_held_dictation_says_which_identifier_differs(service, console, sr_attributes, expected_attributes):
    film = make_scored_film(1, IssuerOfPatientID="NORTH")
    service.receive_objects(film, make_text_sr("Clear.", film, **sr_attributes))

    assert re.findall("is held: .*? another (.*?)[.]", console.get_text("/console/studies/1")) == [expected_attributes]
    assert f"another {expected_attributes}" in console.get_text("/console/health")


def test_study_page_offers_retry_only_while_dictation_is_failed(service, console):
    service.receive_objects(make_scored_film(), make_text_sr("It CRASHES.", make_scored_film()))
    service.deliver_reports()
    assert "Retry this study" in console.get_text("/console/studies/1")

    service.worker.is_repaired = True
    assert "0 films and 1 dictation." in console.post("/console/retry").text
    service.run_until_idle()
    assert service.deliver_reports() == [(1, 2)]
    assert "Retry this study" not in console.get_text("/console/studies/1")


def test_health_page_lists_problems_and_retry_applies_only_to_selection(service, console):
    service.receive_objects(
        make_scored_film(1),
        make_scored_film(2),
        make_scored_film(3, **FAILING_ATTRIBUTES),
        make_text_sr("Clear.", make_scored_film(1), PatientID="ANOTHER"),
    )
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
    page_text = console.get_text("/console/health")
    for expected_text in ("pacs has refused 2 reports", "1 film failed", "ACC000001 ANOTHER held: films that share"):
        assert expected_text in page_text

    assert console.post("/console/retry", data={"destination": "nowhere"}).status_code == 404
    assert "retried by ann at 192.0.2.7" in console.post("/console/retry", data={"study": 2}).text
    assert service.deliver_reports() == [(2, 1)]
    response = console.post("/console/retry", data={"destination": "pacs"})
    assert "Retrying 1 report, 0 films and 0 dictations" in response.text

    service.worker.is_repaired = True
    console.post("/console/retry")
    service.run_until_idle()
    assert service.deliver_reports() == [(1, 1), (3, 1)]
    assert console.notification_count == 3
