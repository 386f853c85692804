"""HL7 in both directions: from sending an ORU to the daemon's ACK, and building and delivering cxrd's own ORU."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from hl7.client import MLLPClient

from benchmarks.inputs import create_disk_directory
from benchmarks.targets import require
from benchmarks.timing import format_duration, measure_medians, print_table
from cxrd.config import Hl7Destination
from cxrd.delivery.kinds.hl7 import Hl7Transport
from cxrd.reports.oru import build_oru
from cxrd.storage.database.studies import StoredReport
from tests.daemon.reports.cases import make_analysis_from_findings, make_header
from tests.support.hl7 import FakeRis, build_frame, build_message, build_msh, build_obx, build_oru_message, build_pid
from tests.support.processes import Daemon, query_database

ROUND_COUNT = 11
_TEXT_SEGMENT = build_obx("There is a small left pleural effusion with adjacent atelectasis.", "&GDT")
_PDF_SEGMENT = build_obx("^AP^PDF^Base64^" + "A" * 15_000_000, f2="ED")
_SEGMENTS_BY_REPORT = {
    "A report of 20 lines": [_TEXT_SEGMENT] * 20,
    "200 lines": [_TEXT_SEGMENT] * 200,
    "2,000 lines": [_TEXT_SEGMENT] * 2000,
    "20 lines and a PDF of 15 MB": [_TEXT_SEGMENT] * 20 + [_PDF_SEGMENT],
}


def run(bundle_directory: Path) -> None:
    call_count = ROUND_COUNT + 1
    with ExitStack() as stack:
        daemon = Daemon(stack.enter_context(create_disk_directory()), bundle_directory.absolute(), hl7={"port": 0})
        stack.callback(daemon.kill)
        (port,) = daemon.wait_for_log(r"HL7 is served on \S+:(\d+)")
        client = stack.enter_context(MLLPClient("127.0.0.1", int(port)))
        ris = stack.enter_context(closing(FakeRis()))
        transport = Hl7Transport(Hl7Destination(**ris.get_destination_settings()), "CXRD")
        header = make_header()

        def create_sender(create_message: Callable[[], str]) -> Callable[[], None]:
            frames = iter([build_frame(create_message()) for _ in range(call_count)])
            return lambda: require(b"MSA|AA|" in client.send(next(frames)), "A message was not accepted.")

        def build_report() -> StoredReport:
            control_id, message = build_oru(make_analysis_from_findings(), header, None)
            return StoredReport("oru", "", control_id, message)

        report = build_report()
        functions: dict[str, Callable[[], object]] = {
            name: create_sender(partial(build_oru_message, *segments)) for name, segments in _SEGMENTS_BY_REPORT.items()
        }
        functions["An ADT message, which is dropped"] = create_sender(
            lambda: build_message(build_msh(f9="ADT^A08"), build_pid())
        )
        functions["Building cxrd's ORU"] = build_report
        functions["Delivering it"] = lambda: list(transport.send_reports([report]))
        medians_s = measure_medians(functions, ROUND_COUNT)
        dictations = query_database(daemon.state_directory, "SELECT 1 FROM dictations WHERE content IS NOT NULL")
        require(len(dictations) == len(_SEGMENTS_BY_REPORT) * call_count, "The database lacks some of the reports.")
        require(len(ris.messages) == call_count, "The RIS lacks some of the messages.")
    rows = [[name, format_duration(median_s)] for name, median_s in medians_s.items()]
    print_table(["HL7 on loopback", "Median"], rows)
