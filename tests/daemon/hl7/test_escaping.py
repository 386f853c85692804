"""HL7 escape sequences."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrd.hl7.escaping import STANDARD_DELIMITERS, Delimiters


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.text(st.sampled_from('|^~\\&!*]$@"X0D.br\r\n\x0b\x1cé日 ')),
    st.sampled_from([STANDARD_DELIMITERS, Delimiters(*"!*]$@")]),
)
def test_escaped_text_has_no_delimiters_and_round_trips(text, delimiters):
    escaped_text = delimiters.escape_text(text)
    assert delimiters.unescape_text(escaped_text, "utf-8") == text
    assert escaped_text.isprintable()
    separators = {delimiters.field, delimiters.component, delimiters.repetition, delimiters.subcomponent}
    assert separators.isdisjoint(escaped_text)
