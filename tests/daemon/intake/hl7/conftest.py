import hl7
import pytest

from cxrd.config import Hl7Config
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.storage.database.audit_log import Sender


@pytest.fixture
def send_message(service):
    """Return a function that handles a message, runs the pipeline, and returns the parsed ACK or None."""

    def handle_message(message, *, is_complete=True, run_pipeline=True, **settings):
        handler = Hl7MessageHandler(Hl7Config(**settings), service.ingestor)
        ack = handler.handle_frame(MllpFrame(message, is_complete), Sender("HL7", high_priority=True))
        if run_pipeline:
            service.run_until_idle()
        return hl7.parse(ack, "latin-1") if ack else None

    return handle_message
