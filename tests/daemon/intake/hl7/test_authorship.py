"""Who counts as the author of a received report."""

import pytest

from cxrd.storage.database.dictation_status import DictationStatus
from cxrd_models.results import FindingsOrigin
from tests.daemon.intake.hl7.parsing import parse_content
from tests.support.hl7 import (
    FINDINGS,
    RADIOLOGIST,
    build_mdm_message,
    build_msh,
    build_obr,
    build_obx,
    build_oru_message,
    build_txa,
)

NOTICE = "AI draft, not reviewed. Made by research software."
REPORT_WITH_NOTICE = build_obx(f"FINDINGS: {FINDINGS}~IMPRESSION: Pneumonia.~{NOTICE}")
OWN_OBX = build_obx(NOTICE, "NOTICE^Notice^99CXRD", f17="AI^Algorithm^99CXRD")
SIGNED_ORDER = build_obr(f25="F", f32=RADIOLOGIST)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (build_oru_message(build_obx(f18="SERVER7")), {}),
        (build_oru_message(build_obx(f17="^Algorithm")), {}),
        (build_oru_message(build_obx(), build_obx("Net 2", "111001^Algorithm Name^DCM")), {}),
        (build_oru_message(build_obx(), "PRT||UC||EQUIP||||||SERVER7"), {}),
        (build_oru_message(header=build_msh(f3="CHEST_AI"), order=SIGNED_ORDER), {}),
        (build_oru_message(build_obx(f18="SERVER7"), order=SIGNED_ORDER), {}),
        (build_oru_message(header=build_msh(f3="SECONDLOOK"), order=build_obr(f25="X")), {"applications": ["RIS"]}),
        (build_mdm_message(f3="SECONDLOOK"), {"applications": ["RIS"]}),
    ],
    ids=["OBX-18", "OBX-17", "OBX-3", "PRT-10", "MSH-3 of a final", "only marked text", "unlisted ORU", "unlisted MDM"],
)
def test_device_authored_message_is_rejected(message, settings):
    assert parse_content(message, **settings).status is DictationStatus.DEVICE_AUTHORED


@pytest.mark.parametrize(
    ("message", "is_dictated"),
    [
        *((build_oru_message(order=build_obr(**{field: RADIOLOGIST})), True) for field in ("f32", "f33", "f35")),
        *((build_oru_message(order=build_obr(f32=name)), True) for name in ("77", "^Phantom^Reader", "&Phantom")),
        (build_oru_message(build_obx(f16="77^Phantom^Reader")), True),
        (build_oru_message(build_obx(), "PRT||UC||PRI|77^Phantom"), True),
        *((build_mdm_message(build_txa(**{field: "77^Phantom"})), True) for field in ("f9", "f22")),
        (build_oru_message(), False),
        (build_mdm_message(), False),
        *((build_oru_message(order=build_obr(**{field: RADIOLOGIST})), False) for field in ("f16", "f34")),
        (build_oru_message(build_obx(), "PRT||UC||OP|77^Phantom"), False),
        (build_oru_message(build_obx(), build_obx("0.1", "DOSE", f2="NM", f16="78^Technologist")), False),
        *(
            (build_oru_message(order=build_obr(f32=name)), False)
            for name in ('""', "^^^", "^20240506", "UNKNOWN", "1&Chest&AI", "&Ris")
        ),
    ],
)
def test_text_is_dictated_only_if_message_names_an_author(message, is_dictated):
    assert parse_content(message).origin == FindingsOrigin("RIS", is_dictated)


def test_application_name_is_one_short_line():
    header = build_msh(f3=rf"Second\.br\Look\X00\{'k' * 100}^1.2.3^ISO")
    assert parse_content(build_oru_message(header=header)).origin.application == f"Second Look {'k' * 52}"


@pytest.mark.parametrize(
    ("message", "settings", "expected_findings"),
    [
        (build_oru_message(REPORT_WITH_NOTICE, order=build_obr(f25="F")), {}, FINDINGS),
        (build_mdm_message(build_txa(), REPORT_WITH_NOTICE), {}, FINDINGS),
        (build_oru_message(OWN_OBX, build_obx(), order=build_obr(f25="F")), {}, FINDINGS),
        (build_oru_message(OWN_OBX, header=build_msh(f3="CXRD"), order=SIGNED_ORDER), {}, ""),
        (build_oru_message(build_obx(), build_obx("Mass.", f18="SERVER7"), order=SIGNED_ORDER), {}, FINDINGS),
        (build_oru_message(header=build_msh(f3="RAD_AI"), order=SIGNED_ORDER), {"applications": ["RAD_AI"]}, FINDINGS),
    ],
    ids=["notice", "notice in MDM", "own OBX", "only own OBX", "another device's OBX", "listed application"],
)
def test_signed_report_is_final_whatever_software_contributed(message, settings, expected_findings):
    content = parse_content(message, **settings)
    assert (content.is_final, content.findings) == (True, expected_findings)


def test_cancellation_that_keeps_notice_is_a_retraction():
    assert parse_content(build_oru_message(REPORT_WITH_NOTICE, order=build_obr(f25="X"))).is_retraction


def test_preliminary_findings_of_person_are_used_if_notice_is_outside_them():
    assert parse_content(build_oru_message(REPORT_WITH_NOTICE, order=build_obr(f32=RADIOLOGIST))).findings == FINDINGS


@pytest.mark.parametrize(
    "message",
    [
        build_oru_message(REPORT_WITH_NOTICE),
        build_oru_message(build_obx(f"{NOTICE}~{FINDINGS}"), order=build_obr(f32=RADIOLOGIST)),
        build_oru_message(OWN_OBX, order=build_obr(f25="F")),
        build_oru_message(build_obx(NOTICE, f11="W"), order=build_obr(f25="R")),
    ],
    ids=["unsigned", "notice in findings", "filed as final", "withdrawal with replaced codes"],
)
def test_returned_result_is_own_output(message):
    assert parse_content(message).status is DictationStatus.OWN_OUTPUT
