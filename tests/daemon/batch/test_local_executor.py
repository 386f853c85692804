"""The real `cxrd batch` process: crashes, signals, device errors and `--watch`."""

import os

from tests.support.batch import (
    CRASH_ON_FINDINGS,
    get_statuses,
    read_finished_results,
    read_results,
    read_results_csv,
    save_image_file,
)
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import CRASH_ATTRIBUTES, HANG_ATTRIBUTES, query_database, wait_until
from tests.support.requirements import require_program


def wait_for_results(command, output_directory):
    assert command.wait() == 0, command.log
    return read_finished_results(output_directory, command.log)


def test_bad_inputs_fail_individually_and_output_directory_is_not_read(start_batch, tmp_path):
    input_directory = tmp_path / "in"
    non_utf8_path = os.fsdecode(b"in/caf\xe9\n.dcm")
    save_dataset(make_chest_film(1, **CRASH_ATTRIBUTES), input_directory / "crashes")
    os.truncate(save_dataset(make_chest_film(2), input_directory / "truncated"), 60000)
    save_dataset(make_chest_film(3), tmp_path / non_utf8_path)
    save_dataset(make_chest_film(4), input_directory / "real/good")
    save_dataset(make_chest_film(5), input_directory / "unreadable").chmod(0)
    (input_directory / "unlistable").mkdir(mode=0)
    os.mkfifo(input_directory / "fifo")
    link_targets = {"parent": ".", "loop": "loop", "dangling": "absent", "alias": "real", "output": "out/reports"}
    for name, target in link_targets.items():
        (input_directory / name).symlink_to(target)
    wrapper = []
    if os.geteuid() == 0:  # root ignores permissions unless it drops these capabilities
        wrapper = [require_program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]

    command = start_batch("in", out="in/out", wrapper=wrapper)
    results = wait_for_results(command, input_directory / "out")
    (input_directory / "unlistable").chmod(0o700)

    failed_names = ("crashes", "truncated", "unreadable", "unlistable", "loop", "dangling")
    expected = {f"in/{name}": "failed" for name in failed_names}
    expected |= {non_utf8_path: "scored", "in/real/good": "scored", "in/fifo": "skipped"}
    assert get_statuses(results) == expected
    assert "Segmentation fault" in results["in/crashes"]["reason"]
    assert f"{results['in/crashes']['logged_as']} failed: set aside" in command.log
    assert "Permission denied" in results["in/unreadable"]["reason"]


def test_findings_that_crash_worker_keep_score_and_are_retried_in_next_run(start_batch, batch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_FINDINGS)
    film = make_chest_film()
    save_dataset(film, tmp_path / "in/film")
    save_dataset(make_text_sr("Large hiatal hernia.", film), tmp_path / "in/sr")

    command = start_batch("in", environment={"PYTHONPATH": str(tmp_path)})
    results = wait_for_results(command, tmp_path / "out")
    assert get_statuses(results) == {"in/film": "scored", "in/sr": "skipped"}
    assert "set aside after 3 tries" in results["in/film"]["notes"][-1]
    assert command.log.count(f"died (Aborted) on {results['in/sr']['logged_as']}") == 3

    result = batch.run("in")["in/film"]
    assert (result["from_findings"], result["notes"]) == (True, [])
    assert "hernia" in result["impression"]


def test_run_resumes_without_repetition_or_loss_after_kill_and_stop(start_batch, batch, tmp_path):
    output_directory = tmp_path / "out"
    for seed in (0, 1, 3):
        save_dataset(make_chest_film(seed), tmp_path / f"in/{seed}")
    save_dataset(make_chest_film(2, **HANG_ATTRIBUTES), tmp_path / "in/2")

    command = start_batch("in")
    command.wait_for_log("the worker hangs")
    command.kill()
    partial_results = read_results(output_directory)
    assert list(partial_results) == ["in/0", "in/1"]
    assert read_results_csv(output_directory) is None

    command = start_batch("in")
    command.wait_for_log("the worker hangs")
    exit_status = command.stop()
    assert exit_status == 1
    assert "the same command resumes" in command.log
    assert read_results(output_directory) == partial_results
    assert list(read_results_csv(output_directory)) == list(partial_results)

    save_dataset(make_chest_film(2), tmp_path / "in/2")
    results = batch.run("in")
    assert partial_results.items() <= results.items()
    assert list(get_statuses(results).values()) == ["scored"] * 4
    assert len(list((output_directory / "reports").iterdir())) == 8


def test_persistent_device_error_ends_run_and_keeps_film_queued(start_batch, tmp_path):
    save_dataset(make_chest_film(), tmp_path / "film")
    (tmp_path / "device-is-broken").touch()
    command = start_batch("film")
    assert command.wait() == 1
    assert command.log.endswith("cxrd: the device is broken (the same command resumes)\n")
    assert query_database(tmp_path / "out/ledger", "SELECT status FROM instances") == [("queued",)]


def test_missing_input_path_fails_before_output_is_created(start_batch, tmp_path):
    command = start_batch(".", "absent")
    assert command.wait() == 1
    assert command.log == "cxrd: absent does not exist or cannot be reached\n"
    assert not (tmp_path / "out").exists()


def test_watch_updates_results_csv_and_never_reads_it_as_input(start_batch, tmp_path):
    def wait_for_csv_statuses(expected):
        wait_until(lambda: get_statuses(read_results_csv(tmp_path / "in") or {}) == expected)

    save_dataset(make_chest_film(), tmp_path / "in/a")
    command = start_batch("in", "--watch", out="in")
    wait_for_csv_statuses({"in/a": "scored"})
    (tmp_path / "in/a").write_text("no longer a film")
    wait_for_csv_statuses({"in/a": "skipped"})
    assert command.stop() == 0
    assert list(read_results(tmp_path / "in")) == ["in/a"]


def test_watch_updates_results_for_new_and_changed_files(start_batch, tmp_path, study_films):
    def wait_for_condition(condition):
        def read_matching_results():
            results = read_results(tmp_path / "in/out")
            return results if condition(results) else None

        return wait_until(read_matching_results)

    save_dataset(study_films[2], tmp_path / "in/z")
    save_image_file(tmp_path / "in/cd/logo.png")
    command = start_batch("./in", "--watch", out="in/out")
    first_reports = wait_for_condition(lambda results: len(results) == 2)["./in/z"]["reports"]

    save_dataset(study_films[0], tmp_path / "in/later/a")
    assert wait_for_condition(lambda results: "./in/later/a" in results)["./in/later/a"]["reports"] == first_reports

    (tmp_path / "in/z").write_text("no longer a film")
    (tmp_path / "in/cd/DICOMDIR").write_text("an index")
    wait_for_condition(lambda results: list(get_statuses(results).values()).count("skipped") == 3)
    wait_for_condition(lambda results: results.get("./in/later/a", {}).get("reports") not in (None, first_reports))

    save_dataset(make_text_sr("Small left pleural effusion.", study_films[0]), tmp_path / "in/sr")
    wait_for_condition(lambda results: results.get("./in/later/a", {}).get("from_findings") and "./in/sr" in results)
    assert command.stop() == 0
    assert len(read_results(tmp_path / "in/out")) == 5
