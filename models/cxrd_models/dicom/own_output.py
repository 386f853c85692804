"""Recognition of cxrd's own output, which must never be scored or read as a radiologist's findings."""

from pydicom import Dataset

from cxrd_models import MANUFACTURER
from cxrd_models.dicom.attributes import get_string


def is_own_manufacturer(name: str) -> bool:
    """Return whether `name`, a DICOM Manufacturer or an HL7 sending application, is cxrd's. Case is ignored."""
    return name.casefold() == MANUFACTURER.casefold()


def is_own_output(dataset: Dataset) -> bool:
    return is_own_manufacturer(get_string(dataset, "Manufacturer"))
