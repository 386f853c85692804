"""Which headers the filter rejects and accepts, and the outcome of each real sample file."""

import math

import pytest
from pydicom import Dataset, uid

from cxrd_models import MANUFACTURER
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import read_film
from cxrd_models.films.header_filter import SOP_CLASSES
from tests.support.images import make_chest_film
from tests.support.requirements import require_shared_path

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR")
MAX_JPEGS_PER_COLLECTION = 400  # The largest collection has over 19,000 files, all from one encoder.
NO_ANATOMY_ATTRIBUTES = dict.fromkeys(["BodyPartExamined", "ViewPosition", "PatientOrientation"])


def make_code_sequence(value, scheme, meaning):
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, scheme, meaning
    return [item]


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        *({"SOPClassUID": sop_class} for sop_class in SOP_CLASSES),
        *({"Modality": value} for value in (None, "", "DX", "DR", "OT", "SC", "RG", "XRAY")),
        *({"BodyPartExamined": value} for value in ("", "chest", "PORT CHEST", "THORAX", "CHESTABDOMEN", "RIBCAGE")),
        *({"BodyPartExamined": value} for value in ("CHEST_ABDOMEN", "LUNG", "UNKNOWN", "SHIP")),
        *({"ViewPosition": value} for value in ("", "ap", "AP SUPINE", "PA/LAT", "ERECT")),
        *({"PatientOrientation": value} for value in ("", "L", ["R", "F"], ["F", "L"], ["P", "L"], ["LP", "F"])),
        *({"SeriesDescription": value} for value in ("Chest PA and Lateral", "Thorax p.a. + seitl.", "Chest w/ lat")),
        *({"SeriesDescription": value} for value in ("Thorax face et profil", "Bilateral", "Main room", "LL nodule")),
        {"StudyDescription": "Chest PA and Lateral"},
        {"StudyDescription": "Dog bite, lateral hip pain"},
        {"ViewPosition": "PA", "ProtocolName": "Chest lateral"},
        {"BodyPartExamined": "CHEST", "SeriesDescription": "Pre-op hip"},
        {"ViewCodeSequence": make_code_sequence("272479007", "SCT", "postero-anterior")},
        {"AnatomicRegionSequence": make_code_sequence("416550000", "SCT", "Chest and Abdomen")},
        {"AnatomicRegionSequence": make_code_sequence("29836001", "99LOCAL", "Region 4")},
        {"PatientSpeciesDescription": "Homo sapiens"},
        {"ImageType": ["DERIVED", "PRIMARY"]},
        {"ImageType": ["DERIVED", "SECONDARY", "POST_PROCESSED"]},
        *({"QualityControlImage": value} for value in ("", "NO", "BOTH")),
        *({"SeriesDescription": value} for value in ("Chest PA, QC passed", "Chest, phantom tumor?")),
        {"Manufacturer": f"{MANUFACTURER} imaging"},
    ],
)
def test_filter_accepts_blank_unknown_or_ambiguous_values(load_pixels, attributes):
    assert sorted(load_pixels(make_chest_film(**NO_ANATOMY_ATTRIBUTES | attributes)).shape) == [240, 256]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"SOPClassUID": uid.CTImageStorage}, "CT Image Storage"),
        ({"SOPClassUID": uid.ComprehensiveSRStorage, "PixelData": None}, "Comprehensive SR"),
        ({"SOPClassUID": "1.2.3.4"}, "private UID"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "For Processing"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "For Processing"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "mr"}, "Modality says MR"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Manufacturer": MANUFACTURER}, "own output"),
        ({"SOPClassUID": uid.BasicTextSRStorage, "Manufacturer": MANUFACTURER, "PixelData": None}, "own output"),
        ({"BodyPartExamined": "ABDOMEN"}, "not a chest"),
        ({"BodyPartExamined": "Left knee"}, "KNEE"),
        ({"BodyPartExamined": "THORACIC SPINE"}, "SPINE"),
        ({"BodyPartExamined": "MAIN"}, "MAIN"),
        (
            {"AnatomicRegionSequence": make_code_sequence("29836001", "SCT", "Anca")},
            "Anatomic Region Sequence says HIP",
        ),
        ({"AnatomicRegionSequence": make_code_sequence("7", "99LOCAL", "Rodilla")}, "RODILLA"),
        ({"SpecificCharacterSet": "ISO_IR 100", "SeriesDescription": "Hüfte a.p."}, "HUFTE"),
        *(({"ViewPosition": value}, "not a frontal") for value in ("LL", "RL", "lateral", "LLD", "RAO", "AP OBLIQUE")),
        ({"ViewCodeSequence": make_code_sequence("399173006", "SCT", "sinistra")}, "View Code Sequence says LATERAL"),
        ({"ViewPosition": "PA", "ViewCodeSequence": make_code_sequence("R-10236", "SRT", "")}, "LATERAL"),
        ({"ViewPosition": "PA", "PatientOrientation": ["A", "F"]}, "Patient Orientation"),
        ({"PatientOrientation": ["H", "PL"]}, "Patient Orientation"),
        ({"ViewPosition": "PA", "SeriesDescription": "W Chest Lat."}, "says LAT"),
        ({"StudyDescription": "Chest PA and Lateral", "SeriesDescription": "Lateral"}, "LATERAL"),
        ({"SeriesDescription": "Thorax seitlich"}, "SEITLICH"),
        ({"ProtocolName": "THORAX PROFIL"}, "PROFIL"),
        ({"AcquisitionDeviceProcessingDescription": "TORAX PERFIL"}, "PERFIL"),
        ({"BodyPartExamined": "CHEST", "QualityControlImage": "YES"}, "Quality Control Image says YES"),
        ({"QualityControlSubject": "YES"}, "Quality Control Subject says YES"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "QC"]}, "Image Type says QC"),
        ({"BodyPartExamined": "PHANTOM"}, "a phantom"),
        ({"BodyPartExamined": "CHEST", "SeriesDescription": "Chest phantom PA"}, "says PHANTOM"),
        ({"AnatomicRegionSequence": make_code_sequence("113681", "DCM", "Phantom")}, "a phantom"),
        ({"ProtocolName": "Daily QC"}, "quality-control"),
        ({"SpecificCharacterSet": "ISO_IR 100", "ProtocolName": "Konstanzprüfung"}, "quality-control"),
        ({"PatientSpeciesDescription": "Dog"}, "not a human"),
        ({"PatientSpeciesCodeSequence": make_code_sequence("448169003", "SCT", "")}, "not a human"),
    ],
)
def test_filter_rejects_known_term_with_reason(load_film, attributes, reason):
    with pytest.raises(FilmDeclinedError, match=reason):
        load_film(make_chest_film(**NO_ANATOMY_ATTRIBUTES | attributes))


def test_rejection_reason_excludes_free_text(load_film):
    with pytest.raises(FilmDeclinedError) as raised:
        load_film(make_chest_film(SeriesDescription="Lateral for Phantom Number0"))
    assert str(raised.value) == "not a frontal view: Series Description says LATERAL"


def test_filter_runs_before_decoding(load_film):
    with pytest.raises(FilmDeclinedError):
        load_film(make_chest_film(ViewPosition="LL", PixelData=b"\0\0"))


HIP_OUTCOME = FilmDeclinedError, "not a chest: .* HIP"
LEG_OUTCOME = FilmDeclinedError, "not a chest: .* EXTREMITY"
# The expected error type and reason of each file, or None if it is read.
EXPECTED_OUTCOMES = {
    "agfa_chrJapMulti": (FilmFailedError, "before any Pixel Data"),
    "highdicom_dx_image": (FilmDeclinedError, "not a human"),
    "siim_jpeg_baseline": None,
    "udacity_test1": None,
    "udacity_test2": None,
    "udacity_test4": None,
    "udacity_test5": (FilmDeclinedError, "Modality says CT"),
    "weasis_cr_104": (FilmDeclinedError, "flat picture"),
    "wg04_CT1_JPLL": (FilmDeclinedError, "CT Image Storage"),
    "wg04_RG1_J2KI": None,
    "wg04_RG2_J2KR": HIP_OUTCOME,
    "wg04_RG2_JPLL": HIP_OUTCOME,
    "wg04_RG2_JPLY": HIP_OUTCOME,
    "wg04_RG3_J2KI": LEG_OUTCOME,
    "wg04_RG3_JLSL": LEG_OUTCOME,
    "wg04_RG3_RLE": LEG_OUTCOME,
    "wg04_US1_J2KI": (FilmDeclinedError, "Ultrasound"),
    # A test pattern and a negative. Their headers pass, and only the pixel filter can reject them.
    "offis_vlut_04": None,
    "siim_fake_monochrome1": None,
}


def test_expected_outcomes_cover_every_real_file():
    assert {path.stem for path in require_shared_path("data/dicom").glob("*.dcm")} == set(EXPECTED_OUTCOMES)


@pytest.mark.parametrize(("name", "outcome"), EXPECTED_OUTCOMES.items())
def test_real_file_has_expected_outcome(name, outcome):
    path = require_shared_path(f"data/dicom/{name}.dcm")
    if outcome is None:
        assert read_film(path).picture.std() > 30
    else:
        error_type, reason = outcome
        with pytest.raises(error_type, match=reason):
            read_film(path)


@pytest.mark.slow
@pytest.mark.parametrize("collection", ["films/kermany", "films/nih", "films/nih256", "views"])
def test_read_film_accepts_real_jpegs(collection):
    paths = sorted(require_shared_path(f"data/{collection}").rglob("*.jp*g"))
    assert paths
    step = math.ceil(len(paths) / MAX_JPEGS_PER_COLLECTION)
    for path in paths[::step]:
        assert read_film(path).picture.max() == 255, path.name
