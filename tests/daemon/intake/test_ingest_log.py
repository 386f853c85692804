from cxrd.intake import ingest_log


def test_many_unused_files_are_logged_as_summary(clock, monkeypatch):
    lines = []
    monkeypatch.setattr(ingest_log._log, "info", lambda template, *values: lines.append(template % values))
    log = ingest_log.UnusedFileLog(clock)

    for _ in range(20_000):
        log.record_file("skipped", "not DICOM")
    log.log_summary_if_due()
    assert lines == ["an input file is skipped: not DICOM"] * 10

    clock.now += 60
    log.record_file("failed", "truncated")
    assert lines[10].startswith("19,990 more input files not used, mostly: 19,990 skipped: not DICOM.")
    assert lines[11:] == ["an input file is failed: truncated"]
