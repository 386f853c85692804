"""The evidence about a dictation's author that SRs and HL7 messages have in common."""

from cxrd.reports import wording
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import Rejection
from cxrd_models.results import FindingsOrigin

OWN_OUTPUT = Rejection(DictationStatus.OWN_OUTPUT, DictationStatus.OWN_OUTPUT.value)

_MAX_APPLICATION_LENGTH = 64


def build_origin(application: str, *, is_dictated: bool) -> FindingsOrigin:
    """Return an origin whose `application` is one short, printable line, because reports quote it."""
    printable_name = "".join(character if character.isprintable() else " " for character in application)
    return FindingsOrigin(" ".join(printable_name.split())[:_MAX_APPLICATION_LENGTH], is_dictated)


def has_draft_notice(text: str) -> bool:
    """Return whether `text` has the notice of cxrd's reports, in any case and layout."""
    return wording.DRAFT.casefold() in " ".join(text.casefold().split())
