import subprocess
import sys
import warnings

import pytest
from pydicom import Dataset

from cxrd_models.dicom.attributes import get_code_string, get_items, get_string
from cxrd_models.dicom.own_output import is_own_manufacturer, is_own_output
from cxrd_models.errors import FilmFailedError
from tests.support.images import make_chest_film, save_dataset
from tests.support.raw_datasets import make_raw_dataset

pytestmark = pytest.mark.filterwarnings("error")  # pydicom's validators would quote a value in a warning.


@pytest.mark.parametrize("implicit_vr", [False, True])
@pytest.mark.parametrize(
    ("character_set", "encoded", "expected"),
    [
        (b"ISO_IR 100", b"H\xfcfte", "Hüfte"),
        (b"ISO_IR 192", "œdème".encode(), "œdème"),
        (b"ISO_IR 203", b"\xbddema", "œdema"),
        (b"\\ISO 2022 IR 203", b"\x1b-b\xbddema", "œdema"),
        (b"\\ISO 2022 IR 58", b"\x1b$)A" + "肺炎".encode("gb2312"), "肺炎"),
    ],
)
def test_get_string_decodes_character_set_at_any_depth(character_set, encoded, expected, implicit_vr):
    dataset = make_raw_dataset(
        implicit_vr=implicit_vr,
        SpecificCharacterSet=character_set,
        StudyDescription=encoded,
        ContentSequence=[{"ContentSequence": [{"TextValue": encoded}]}],
    )
    assert get_string(dataset, "StudyDescription") == expected
    (item,) = get_items(dataset, "ContentSequence")
    (nested_item,) = get_items(item, "ContentSequence")
    assert get_string(nested_item, "TextValue") == expected


def test_get_string_prefers_character_set_of_sequence_item():
    dataset = make_raw_dataset(
        SpecificCharacterSet=b"ISO_IR 100",
        ContentSequence=[{"SpecificCharacterSet": b"ISO_IR 203", "TextValue": b"\xbd"}, {"TextValue": b"\xbd"}],
    )
    assert [get_string(item, "TextValue") for item in get_items(dataset, "ContentSequence")] == ["œ", "½"]


@pytest.mark.slow
def test_get_string_decodes_latin_9_without_daemon_imports(tmp_path):
    path = save_dataset(make_chest_film(SpecificCharacterSet="ISO_IR 100", StudyDescription="½dema"), tmp_path / "film")
    path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"ISO_IR 203"))
    script = (
        "import pathlib, sys\n"
        "from cxrd_models.dicom import attributes, file_reader\n"
        "print(ascii(attributes.get_string(file_reader.read_header(pathlib.Path(sys.argv[1])), 'StudyDescription')))"
    )
    output = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert output.strip() == ascii("œdema")


@pytest.mark.parametrize(
    ("keyword", "encoded", "expected", "expected_exact"),
    [
        ("PatientID", b" 007\0", "007", " 007"),
        ("PatientID", b"A \\ B", "A\\B", "A \\ B"),
        ("PatientID", b"x" * 100, "x" * 100, "x" * 100),
        ("PatientID", b"", "", ""),
        ("PatientID", None, "", ""),
        ("PatientName", b"Doe^Jane^^", "Doe^Jane^^", "Doe^Jane^^"),
        ("StudyInstanceUID", b"1.02.x\0", "1.02.x", "1.02.x"),
        ("TextValue", b" left \\ right ", "left \\ right", " left \\ right"),
        ("ContentSequence", [{"TextValue": b"text"}], "", ""),
    ],
)
def test_get_string_strips_padding_without_validating(keyword, encoded, expected, expected_exact):
    dataset = make_raw_dataset(**{keyword: encoded})
    assert get_string(dataset, keyword) == expected
    assert get_string(dataset, keyword, exact=True) == expected_exact


def test_get_string_reads_values_set_in_memory():
    dataset = Dataset()
    dataset.PatientName, dataset.PatientOrientation, dataset.InstanceNumber = "Doe^Jane", ["L", "F"], 0
    assert get_string(dataset, "PatientName") == "Doe^Jane"
    assert get_string(dataset, "PatientOrientation") == "L\\F"
    assert get_string(dataset, "InstanceNumber") == "0"


@pytest.mark.parametrize(("character_set", "encoded"), [(b"ISO_IR 192", b"A\xff"), (b"hex", b"A\xff\x1b(B")])
def test_get_string_marks_undecodable_bytes(character_set, encoded):
    dataset = make_raw_dataset(SpecificCharacterSet=character_set, PatientID=encoded)
    with warnings.catch_warnings(action="ignore"):  # pydicom's warning names the encoding, not the value.
        assert get_string(dataset, "PatientID").startswith("A\N{REPLACEMENT CHARACTER}")


def test_get_code_string_converts_to_upper_case():
    assert get_code_string(make_raw_dataset(ViewPosition=b"pa "), "ViewPosition") == "PA"


@pytest.mark.parametrize("strict", [False, True])
def test_get_items_is_empty_when_attribute_is_absent_or_not_sequence(strict):
    dataset = make_raw_dataset(PatientID=b"x" * 100)
    assert get_items(dataset, "ContentSequence", strict=strict) == []
    assert get_items(dataset, "PatientID", strict=strict) == []


def test_get_items_raises_for_damaged_sequence_only_if_strict():
    dataset = make_raw_dataset(ContentSequence=b"junk")
    assert get_items(dataset, "ContentSequence") == []
    with pytest.raises(FilmFailedError, match="ContentSequence is damaged"):
        get_items(dataset, "ContentSequence", strict=True)


@pytest.mark.parametrize(("name", "expected"), [("cxrd", True), ("CXRD", True), ("cxrd imaging", False), ("", False)])
def test_own_output_matches_entire_manufacturer_in_any_case(name, expected):
    assert is_own_manufacturer(name) is expected
    assert is_own_output(make_raw_dataset(Manufacturer=f" {name}".encode())) is expected
