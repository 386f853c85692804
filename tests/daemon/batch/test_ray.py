"""The real `cxrd batch --ray`, on a real cluster."""

import os
import shutil
import signal
import socket
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from cxrd.batch.ray.tasks import NodeConfig, check_node
from cxrd_models.bundle.reader import Bundle
from cxrd_models.bundle.writer import write_manifest
from tests.support import processes
from tests.support.batch import (
    CRASH_ON_FINDINGS,
    GERMAN_FINDINGS,
    get_statuses,
    read_comparable_results,
    read_results,
    read_results_csv,
    save_image_file,
)
from tests.support.cluster import RayCluster
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import CRASH_ATTRIBUTES, HANG_ATTRIBUTES, has_exited, query_database, wait_until

# Beside the usual faults, a worker pauses after the number of films in the file "pause-after", and overwrites an input
# named "changes" while it analyses it.
SITECUSTOMIZE_SOURCE = f"""
import runpy
runpy.run_path({str(Path(processes.__file__).parent / "faults/sitecustomize.py")!r})
{CRASH_ON_FINDINGS}
if "cxrd.worker" in sys.orig_argv:
    import itertools, pathlib, signal
    limit_path, film_counter, original_analyse = pathlib.Path("pause-after"), itertools.count(), Analyzer.analyse

    def analyse_with_faults(self, path):
        if limit_path.exists() and next(film_counter) >= int(limit_path.read_text()):
            pathlib.Path(f"paused-{{os.getpid()}}").touch()
            signal.pause()
        if path.name == "changes":
            path.write_bytes((path.parent.parent / "replacement").read_bytes())
        return original_analyse(self, path)

    Analyzer.analyse = analyse_with_faults
"""


@pytest.fixture(scope="module")
def fault_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": python_path, "DEVICE_IS_BROKEN": "device-is-broken"}


@pytest.fixture(scope="module")
def shared_cluster(fault_environment):
    with closing(RayCluster(fault_environment)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The shared cluster, with at least its head. Each further node costs several seconds of imports in every run."""
    if not shared_cluster.nodes:
        shared_cluster.add_node()
    yield shared_cluster
    (shared_cluster.directory / "pause-after").unlink(missing_ok=True)


@pytest.fixture
def start_driver(start_batch, cluster):
    def start_process(*arguments, **options):
        ray_arguments = ("--ray", cluster.address, "--ray-cpus", 1)
        return start_batch(*arguments, *ray_arguments, environment=cluster.environment, **options)

    return start_process


def wait_for_paused_workers(cluster):
    """Wait until a worker has paused on each node, and return their processes."""
    wait_until(lambda: len(list(cluster.directory.glob("paused-*"))) == len(cluster.nodes))
    marker_paths = list(cluster.directory.glob("paused-*"))
    for path in marker_paths:
        path.unlink()
    return [psutil.Process(int(path.name.removeprefix("paused-"))) for path in marker_paths]


def create_mixed_inputs(input_directory, table_path, study_films):
    """Write films, SRs and table rows that together reach every kind of result."""
    for name, film in zip("amx", study_films, strict=True):
        save_dataset(film, input_directory / name)
    shutil.copy(input_directory / "a", input_directory / "copy")
    films = {seed: make_chest_film(seed) for seed in range(3, 9)}
    datasets = {f"film{seed}": film for seed, film in films.items()} | {
        "-sorts-first": make_text_sr("Right lower lobe pneumonia.", study_films[0]),
        "final": make_text_sr("Left rib fracture.", films[3], final=True),
        "findings-that-crash": make_text_sr("Large hiatal hernia.", films[4]),
        "unmatched": make_text_sr("The lungs are clear.", make_chest_film(20)),
        "z-crashes": make_chest_film(21, **CRASH_ATTRIBUTES),
        "lateral": make_chest_film(22, ViewPosition="LL"),
        "truncated": make_chest_film(23),
    }
    for name, dataset in datasets.items():
        save_dataset(dataset, input_directory / name)
    os.truncate(input_directory / "truncated", 60000)
    save_image_file(input_directory / os.fsdecode(b"caf\xe9.png"))
    table_path.write_text(
        "accession_number,patient_id,findings\n"
        "ACC000005,PHANTOM0005,Large left pneumothorax.\n"
        f"ACC000006,PHANTOM0006,{GERMAN_FINDINGS}\n"
    )


def test_driver_reports_unusable_cluster_and_fails_no_film(start_driver, cluster, tmp_path, tiny_bundle, other_bundle):
    working_directory = Path("/proc/self/cwd")  # resolves differently on the driver and on the nodes
    (tmp_path / "bundle").symlink_to(tiny_bundle)
    (cluster.directory / "bundle").symlink_to(other_bundle)
    gpu_bundle = shutil.copytree(tiny_bundle, tmp_path / "gpu-bundle")
    write_manifest(gpu_bundle, Bundle(gpu_bundle).manifest.model_copy(update={"device": "cuda"}))
    save_dataset(make_chest_film(), tmp_path / "film")
    (tmp_path / "link").symlink_to(working_directory / "film")

    driver_by_message = {
        "is another bundle there": start_driver("film", bundle=working_directory / "bundle", out="a"),
        "has 1 CPU and 1 GPU": start_driver("film", bundle=gpu_bundle, out="b"),
        "does not see the inputs": start_driver("link", out="c"),
    }

    for expected_message, driver in driver_by_message.items():
        assert driver.wait() == 1
        assert expected_message in driver.log.splitlines()[-1]
    assert [read_results(tmp_path / name) for name in "abc"] == [{}, {}, {}]


def test_hanging_and_changed_films_fail_individually_and_sigint_stops_run(start_driver, tmp_path):
    save_dataset(make_chest_film(1), tmp_path / "in/changes")
    save_dataset(make_chest_film(2), tmp_path / "replacement")
    save_dataset(make_chest_film(3), tmp_path / "in/good")
    save_dataset(make_chest_film(4, **HANG_ATTRIBUTES), tmp_path / "in/hangs")

    driver = start_driver("in", "--film-timeout", 1)
    driver.wait_for_log(r"film \d failed", count=2)
    driver.process.send_signal(signal.SIGINT)

    assert driver.wait(timeout=10) == 1
    assert driver.log.endswith("cxrd: stopped before the end; the same command resumes\n")
    assert "thread" not in driver.log
    rows = read_results_csv(tmp_path / "out")
    assert "changed" in rows["in/changes"]["reason"]
    assert "no answer in 1 s" in rows["in/hangs"]["reason"]
    statuses = query_database(tmp_path / "out/ledger", "SELECT status FROM instances ORDER BY id")
    assert statuses == [("failed",), ("scored",), ("failed",)]


def test_results_equal_local_run_after_driver_actor_and_node_are_killed(
    start_batch, start_driver, cluster, fault_environment, tmp_path, study_films
):
    create_mixed_inputs(tmp_path / "Roe^Jane", tmp_path / "table.csv", study_films)
    arguments = ("Roe^Jane", "--findings", "table.csv")
    database_directory = tmp_path / "out/ledger"
    local_run = start_batch(*arguments, out="local", environment=fault_environment)
    cluster.add_node()

    (cluster.directory / "pause-after").write_text("2")
    driver = start_driver(*arguments)
    workers = wait_for_paused_workers(cluster)
    assert {worker.environ()["CXRD_THREADS"] for worker in workers} == {"1"}
    assert "Roe" not in str(psutil.Process(driver.process.pid).cmdline())  # Ray's dashboard shows it
    wait_until(lambda: query_database(database_directory, "SELECT 1 FROM instances WHERE status = 'scored'"))
    driver.kill()
    wait_until(lambda: all(map(has_exited, workers)))

    (cluster.directory / "pause-after").write_text("0")
    driver = start_driver(*arguments)
    head_node, second_node = cluster.nodes
    (head_actor,) = (worker.parent() for worker in wait_for_paused_workers(cluster) if head_node in worker.parents())
    (cluster.directory / "pause-after").unlink()
    cluster.kill_node(second_node)
    head_actor.kill()
    assert driver.wait() == 0, driver.log
    assert local_run.wait() == 0, local_run.log

    results = read_comparable_results(tmp_path / "out")
    assert results == read_comparable_results(tmp_path / "local")
    assert (tmp_path / "out/table-rows.jsonl").read_text() == (tmp_path / "local/table-rows.jsonl").read_text()
    failed_names = {Path(source).name for source, status in get_statuses(results).items() if status == "failed"}
    assert failed_names == {"truncated", "z-crashes"}
    assert sum(result["from_findings"] for result in results.values()) == 5
    assert "set aside" in results["Roe^Jane/film4"]["notes"][-1]
    for event_type in ("scored", "reported"):
        sql = f"SELECT count(*) FROM audit_events WHERE event_type = '{event_type}' GROUP BY instance_id"
        assert set(query_database(database_directory, sql)) == {(1,)}
    logs = cluster.read_logs() + driver.log
    assert "AnalysisActor" in logs
    assert [text for text in ("Roe", "PHANTOM", "ACC0", "pneumothorax", str(tmp_path)) if text in logs] == []


def test_driver_exits_with_cause_when_head_is_lost(start_driver, cluster, tmp_path):
    (cluster.directory / "pause-after").write_text("0")
    driver = start_driver(*(save_dataset(make_chest_film(seed), tmp_path / str(seed)) for seed in range(4)))
    wait_for_paused_workers(cluster)
    cluster.kill_all_nodes()
    assert driver.wait(timeout=20) == 1
    assert "cannot reach a Ray cluster" in driver.log.splitlines()[-1]


def test_check_node_reports_missing_bundle_and_other_version(tiny_bundle, tmp_path):
    bundle_id = Bundle(tiny_bundle).provenance.bundle_id
    config = NodeConfig(version("cxrd"), tiny_bundle, bundle_id, cpus_per_actor=1, film_timeout_s=120)
    assert check_node(config, with_bundle=True) is None
    assert "no readable bundle" in str(check_node(replace(config, bundle_directory=tmp_path), with_bundle=True))
    assert "not 0.0.1" in str(check_node(replace(config, version="0.0.1"), with_bundle=False))


def test_driver_rejects_bad_address_and_watch_in_one_line(start_batch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        command_by_message = {
            f"cannot reach a Ray cluster at {address}: Connection refused": start_batch(".", "--ray", address),
            "--ray takes the HOST:PORT": start_batch(".", "--ray", "local"),
            "--watch cannot be used with --ray": start_batch(".", "--ray", address, "--watch"),
        }
        for expected_message, command in command_by_message.items():
            assert command.wait() == 1
            (line,) = command.log.splitlines()
            assert expected_message in line
