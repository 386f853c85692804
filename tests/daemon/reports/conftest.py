import pytest
from PIL.ImageDraw import ImageDraw

from cxrd.reports import SR_KINDS, ReportKind, report_text
from tests.daemon.reports.cases import read_report


@pytest.fixture(params=SR_KINDS, ids=str)
def kind(request):
    """Each kind of Structured Report."""
    return request.param


@pytest.fixture(params=ReportKind, ids=str)
def any_kind(request):
    """Each kind of DICOM report."""
    return request.param


@pytest.fixture
def collect_text(monkeypatch):
    """Return a function that calls a report builder, and returns the report and the text that a reader of it sees."""

    def build_and_get_text(build, *arguments, **options):
        lines = []
        monkeypatch.setattr(ImageDraw, "text", lambda _canvas, _position, text, *_, **__: lines.append(text))
        report = build(*arguments, **options)
        dataset = read_report(report)
        lines += [element.value for element in dataset.iterall() if element.keyword == "UnformattedTextValue"]
        return report, report_text(dataset) if report.kind in SR_KINDS else " ".join(lines)

    return build_and_get_text
