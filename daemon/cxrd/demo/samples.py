"""Additional studies for the console, made from the two radiographs that come with the `export` extra."""

from pathlib import Path

from pydicom import Dataset, FileMetaDataset, dcmread, uid

# Model-written. This is not a radiologist's reading of the film.
_SAMPLE_FINDINGS = (
    "There are multiple rounded masses in both lungs. The heart size is normal. "
    "No pleural effusion or pneumothorax. No acute bony abnormality."
)
_IDENTITY_KEYWORDS = ("PatientName", "PatientID", "AccessionNumber", "StudyInstanceUID")
_LEG_FILE_NAME = "RG3_UNCR.dcm"


def create_console_samples(chest_film_path: Path) -> list[Dataset]:
    """Return a copy of the sample chest film, a dictation for that copy, and a leg film, which is not analysed."""
    chest_film = _read_as_new_study(chest_film_path, "Sample^Made-up findings", study_number=2)
    leg_film = _read_as_new_study(chest_film_path.with_name(_LEG_FILE_NAME), "Sample^Leg", study_number=3)
    return [chest_film, _create_dictation(chest_film), leg_film]


def _read_as_new_study(path: Path, patient_name: str, study_number: int) -> Dataset:
    film = dcmread(path)
    film.PatientName = patient_name
    film.PatientID = f"SAMPLE{study_number}"
    film.AccessionNumber = f"DEMO{study_number}"
    film.StudyInstanceUID = uid.generate_uid()
    film.SOPInstanceUID = film.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    return film


def _create_dictation(film: Dataset) -> Dataset:
    concept = _create_dataset(CodeValue="121071", CodingSchemeDesignator="DCM", CodeMeaning="Finding")
    text_item = _create_dataset(
        RelationshipType="CONTAINS", ValueType="TEXT", ConceptNameCodeSequence=[concept], TextValue=_SAMPLE_FINDINGS
    )
    report = _create_dataset(
        **{keyword: film[keyword].value for keyword in _IDENTITY_KEYWORDS},
        SOPClassUID=uid.BasicTextSRStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="SR",
        VerificationFlag="UNVERIFIED",
        ValueType="CONTAINER",
        ContentSequence=[text_item],
    )
    report.file_meta = FileMetaDataset()
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return report


def _create_dataset(**attributes: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset
