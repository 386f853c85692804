"""Generated values for the MSH segment of an outgoing message."""

import secrets
from datetime import datetime

_CONTROL_ID_LENGTH = 20  # the maximum length of MSH-10


def format_current_time() -> str:
    """Return the local time with its UTC offset, as an HL7 timestamp."""
    return f"{datetime.now().astimezone():%Y%m%d%H%M%S%z}"


def generate_control_id() -> str:
    return secrets.token_hex(_CONTROL_ID_LENGTH // 2).upper()
