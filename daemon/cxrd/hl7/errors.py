"""The error raised for an HL7 message that cannot be processed."""

from enum import IntEnum

from cxrd_models.errors import CxrdError


class ErrorCondition(IntEnum):
    """The codes of HL7 table 0357 that cxrd sends. Codes from 200 up reject the message as a whole."""

    SEGMENT_SEQUENCE_ERROR = 100
    DATA_TYPE_ERROR = 102
    TABLE_VALUE_NOT_FOUND = 103
    UNSUPPORTED_PROCESSING_ID = 202
    UNSUPPORTED_VERSION_ID = 203
    APPLICATION_INTERNAL_ERROR = 207

    @property
    def is_rejection(self) -> bool:
        return self >= 200


class MessageError(CxrdError):
    """A message, or one order in it, cannot be processed. The text never contains patient data."""

    def __init__(self, reason: str, condition: ErrorCondition = ErrorCondition.DATA_TYPE_ERROR) -> None:
        super().__init__(reason)
        self.condition = condition
