"""The input of each report kind's builder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from cxrd.reports.part10 import Attributes
from cxrd.reports.references import Predecessors
from cxrd.reports.source_attributes import InstanceReference
from cxrd_models.results import StudyResult


@dataclass(frozen=True, repr=False)
class ReportContent:
    result: StudyResult
    source: Dataset  # the deciding film's header, or the predecessor's for a withdrawal
    header: Attributes  # the patient and study attributes, sanitised and corrected
    predecessors: Predecessors
    films: Sequence[InstanceReference] = ()  # the deciding film first; empty for a withdrawal
    dictations: Sequence[InstanceReference] = ()
    pixels: NDArray[np.uint8] | None = None
