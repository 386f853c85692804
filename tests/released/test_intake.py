"""The released DICOM status codes and implementation UID, and the keys and digests that databases already hold."""

import struct

import pytest
from pydicom.datadict import dictionary_VR, tag_for_keyword

from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.instance_metadata import read_instance_metadata
from cxrd.intake.store_request import CANNOT_UNDERSTAND, DOES_NOT_MATCH_SOP_CLASS, OUT_OF_RESOURCES, SUCCESS
from cxrd.net.pynetdicom_patches import create_application_entity
from cxrd_models.films import read_header

ATTRIBUTES = {
    "TransferSyntaxUID": b"1.2.840.10008.1.2.1",
    "SOPClassUID": b"1.2.840.10008.5.1.4.1.1.1",
    "SOPInstanceUID": b"1.2.3.4",
    "StudyDate": b"20240506",
    "StudyTime": b"070809",
    "AccessionNumber": b"ACC1",
    "PatientName": b"Doe^Jane^^",
    "PatientID": b"ID-17",
    "PatientBirthDate": b"19700304",
    "PatientSex": b"F",
    "PatientAge": b"054Y",
    "StudyInstanceUID": b"1.2.3",
}
STUDY_KEY_CASES = {
    "plain": ({}, "8bd0b814a841c09b1ca97bc3613878a70f88a2630ca8361c8a230241b41c0332"),
    "issuer": ({"IssuerOfPatientID": b"SITE"}, "4ae51c9f2e841f877274524bd3c17c2de7ed1a4c9e2636d0910373a9dbb042f3"),
    "placeholder": ({"PatientID": b"Unknown"}, "d6b67302874401c69c52c8da85b98ddb70ec2fc3fda23f685acaebb50a260140"),
    "padded": ({"PatientID": b" ID-18 \0"}, "5aeae1db4b02d9ba679b1dde7031e1a99228bc9785d92100ef160e55e1dee23a"),
    "multivalued": (
        {"PatientID": b"A1\\B2", "PatientName": b"Doe^Jane\\Roe^Jane"},
        "e45991859e067b838238f4245ef65250234f2e046d4122f7473cc8e9fec40c4c",
    ),
    "latin9": (
        {"SpecificCharacterSet": b"ISO_IR 203", "PatientName": b"B\xbduf^Jane"},
        "2813bb9833c59c752e5bbb75ea1da40977ad0d8987bce85e3c3fa8005b167db5",
    ),
    "gb2312": (
        {"SpecificCharacterSet": b"\\ISO 2022 IR 58", "PatientName": b"Wang=\x1b$)A\xcd\xf5"},
        "183c3b6769a2ff14872ba3c067dd3e58b81ee3cec74df9e23f2aa059d10fce7d",
    ),
}


def write_instance(path, overrides):
    """Write a Part 10 file byte by byte, so that its digest does not depend on pydicom's writer."""
    content = bytes(128) + b"DICM"
    values_by_tag = {tag_for_keyword(keyword): value for keyword, value in (ATTRIBUTES | overrides).items()}
    for tag, value in sorted(values_by_tag.items()):
        vr = dictionary_VR(tag)
        padded_value = value + (b"\0" if vr == "UI" else b" ") * (len(value) % 2)
        content += struct.pack("<HH2sH", tag >> 16, tag & 0xFFFF, vr.encode(), len(padded_value)) + padded_value
    path.write_bytes(content)
    return path


def test_store_status_codes_are_released():
    assert (SUCCESS, OUT_OF_RESOURCES, DOES_NOT_MATCH_SOP_CLASS, CANNOT_UNDERSTAND) == (0x0000, 0xA700, 0xA900, 0xC000)


def test_implementation_identification_is_released():
    entity = create_application_entity("CXRD", 1)
    assert entity.implementation_class_uid == "2.25.306843468570841503015623692168059722577"
    assert entity.implementation_version_name.startswith("cxrd_")


@pytest.mark.parametrize(("overrides", "expected_key"), STUDY_KEY_CASES.values(), ids=STUDY_KEY_CASES)
def test_study_key_equals_released_key(tmp_path, overrides, expected_key):
    path = write_instance(tmp_path / "instance", overrides)
    assert read_instance_metadata(path, read_header(path)).study_key == expected_key


def test_content_digest_equals_released_digest(tmp_path):
    path = write_instance(tmp_path / "instance", {})
    assert (
        read_instance_metadata(path, read_header(path)).digest
        == "3cec265bbc033239aef4a5e286ce87215e479497e3a1465f78c97cb6b16f401c"
    )


def test_stat_fingerprint_has_released_format(tmp_path):
    """A change of format would make every watched file new after an upgrade."""
    path = write_instance(tmp_path / "instance", {})
    status = path.stat()
    expected = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    assert next(DirectoryScanner([str(path)]).scan_all()).stat_fingerprint == expected

    (tmp_path / "DICOMDIR").touch()
    assert list(DirectoryScanner([str(tmp_path)]).scan_all())[-1].stat_fingerprint == f"{expected} in export"
