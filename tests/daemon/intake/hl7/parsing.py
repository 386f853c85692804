"""Helpers that parse an ORU or MDM without a server or a database."""

from cxrd.config import Hl7Config
from cxrd.hl7.message import parse_header, parse_segments
from cxrd.intake.hl7.report_parser import parse_reports


def parse_dictations(message, **settings):
    config = Hl7Config(**settings)
    return parse_reports(parse_segments(message, parse_header(message), config.character_set), config)


def parse_content(message, **settings):
    """Return the DictationContent or Rejection of a message that has one dictation."""
    (dictation,) = parse_dictations(message, **settings)
    return dictation.content


def parse_identifiers(message, **settings):
    (dictation,) = parse_dictations(message, **settings)
    return dictation.metadata.identifiers
