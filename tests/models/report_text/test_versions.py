import pytest

from cxrd_models.report_text.versions import ReportVersion, select_latest_versions


def make_version(uid, findings, written_at=0, *, number=1, predecessors=(), is_addendum=False, is_final=False):
    return ReportVersion(findings, written_at, number, uid, predecessors, is_addendum, is_final)


def select_uids(*versions, allow_fallback=False):
    selected = select_latest_versions(versions, lambda version: version, allow_fallback=allow_fallback)
    return [version.sop_instance_uid for version in selected]


@pytest.mark.parametrize(
    "latest",
    [
        pytest.param(make_version("latest", "Mass.", written_at=6), id="newer"),
        pytest.param(make_version("latest", "Mass.", written_at=5, number=2), id="higher-number"),
        pytest.param(make_version("latest", "Mass.", written_at=4, predecessors=["other"]), id="successor"),
        pytest.param(make_version("latest", "Mass.", written_at=4, is_final=True), id="final"),
    ],
)
def test_select_latest_versions_selects_one_report_in_any_input_order(latest):
    other = make_version("other", "Edema.", written_at=5)
    assert select_uids(latest, other) == ["latest"]
    assert select_uids(other, latest) == ["latest"]


def test_select_latest_versions_breaks_tie_by_input_order():
    assert select_uids(make_version("first", "Edema."), make_version("second", "Mass.")) == ["second"]


def test_select_latest_versions_ignores_newer_report_without_findings():
    assert select_uids(make_version("report", "Edema."), make_version("empty", "", written_at=1)) == ["report"]


def test_select_latest_versions_appends_addenda_that_are_new_and_not_older():
    selected = select_uids(
        make_version("second", "Mass.", written_at=7, is_addendum=True),
        make_version("older", "Nodule.", written_at=4, is_addendum=True),
        make_version("report", "No left effusion.", written_at=5),
        make_version("substring", "left effusion.", written_at=5, predecessors=["report"], is_addendum=True),
        make_version("repeat", "Mass.", written_at=8, is_addendum=True),
        make_version("empty", "", written_at=9, is_addendum=True),
    )
    assert selected == ["report", "substring", "second"]


def test_select_latest_versions_appends_addendum_that_no_single_version_repeats():
    selected = select_uids(
        make_version("report", "Edema."),
        make_version("first", "Mass.", is_addendum=True),
        make_version("combined", "Edema.\nMass.", is_addendum=True),
    )
    assert selected == ["report", "first", "combined"]


@pytest.mark.parametrize(
    ("versions", "expected_fallback"),
    [
        pytest.param([], [], id="no-version"),
        pytest.param([make_version("empty", "")], ["empty"], id="no-findings"),
        pytest.param(
            [make_version("replaced", "Edema."), make_version("empty", "", predecessors=["replaced"])],
            ["replaced"],
            id="replaced",
        ),
        pytest.param(
            [make_version("first", "Edema.", is_addendum=True), make_version("second", "Mass.", is_addendum=True)],
            ["first", "second"],
            id="only-addenda",
        ),
    ],
)
def test_select_latest_versions_needs_fallback_when_no_report_qualifies(versions, expected_fallback):
    assert select_uids(*versions) == []
    assert select_uids(*versions, allow_fallback=True) == expected_fallback
