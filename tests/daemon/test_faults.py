"""Short fault injection scenarios on the real daemon. CXRD_FAULT_SEED selects other scenarios."""

from tests.support.fault_injection.fake_destinations import PACS_RESPONSE_FAULTS, RIS_RESPONSE_FAULTS
from tests.support.fault_injection.invariants import find_violations
from tests.support.fault_injection.runner import run_scenario
from tests.support.fault_injection.scenario import KILL_FAULTS, SEED, Fault, FaultType, ScenarioConfig, generate_events
from tests.support.fault_injection.traffic import CORRECTION_KINDS, Channel, InputKind, Transfer


def test_daemon_loses_nothing_under_kills_pacs_faults_and_full_disk(tmp_path, tiny_bundle):
    config = ScenarioConfig(
        study_count=55, kill_count=8, crashing_image_count=1, correction_count=2 * len(CORRECTION_KINDS), sender_count=6
    )

    result = run_scenario(tmp_path, tiny_bundle, SEED, config)

    assert find_violations(result) == {}
    # The remaining assertions show that the scenario exercised what it is meant to.
    event_counts, expected_faults = result.event_counts, (*KILL_FAULTS, *PACS_RESPONSE_FAULTS, *RIS_RESPONSE_FAULTS)
    assert [fault_type for fault_type in expected_faults if not event_counts[fault_type]] == []
    assert event_counts[FaultType.KILL_DAEMON, "busy"] + event_counts[FaultType.KILL_WORKER, "busy"] >= 2
    assert result.find_log_lines("A700.*max_queue")
    # Which write meets the full disk depends on timing. SQLite reports an I/O error if it cannot open its log.
    assert result.find_log_lines("disk is full|No space left|cannot open the database .*disk I/O error")
    assert {(Channel.C_STORE, 0), (Channel.STOW_RS, 200), (Channel.MLLP, "AA")} <= result.response_counts.keys()
    assert any(report.predecessor_uids for report in result.healthy_pacs_reports)
    assert {is_present for report in result.ris_reports for _, is_present in report.decisions} == {False, True}


def test_daemon_loses_nothing_when_studies_are_deleted_on_delivery(tmp_path, tiny_bundle):
    config = ScenarioConfig(study_count=30, kill_count=6, sender_count=6, keep_days=0)

    result = run_scenario(tmp_path, tiny_bundle, SEED, config)

    assert find_violations(result) == {}


def test_daemon_leaks_no_resources_under_faults_without_restart(tmp_path, tiny_bundle):
    config = ScenarioConfig(
        study_count=48, correction_count=len(CORRECTION_KINDS), resource_sample_count=3, max_memory_growth_mb=5
    )

    result = run_scenario(tmp_path, tiny_bundle, SEED, config)

    assert find_violations(result) == {}
    assert result.event_counts["starts"] == 1
    assert {name: len(samples) for name, samples in result.resource_samples.items()} == {"daemon": 3, "worker": 3}


def test_scenario_is_determined_by_seed_and_has_configured_kill_count():
    config = ScenarioConfig(study_count=300, kill_count=31, crashing_image_count=2, correction_count=30)

    events = generate_events(1, config)

    assert events == generate_events(1, config)
    assert events != generate_events(2, config)
    assert sum(isinstance(event, Fault) and event.fault_type in KILL_FAULTS for event in events) == 31
    transfers = [event for event in events if isinstance(event, Transfer)]
    assert {item.kind for transfer in transfers for item in transfer.inputs} == set(InputKind)
    assert {transfer.channel for transfer in transfers} == set(Channel)
