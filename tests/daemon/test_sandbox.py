"""Compares the system calls of a real daemon with the sandbox settings of its systemd unit."""

import os
import re
from contextlib import closing
from functools import cache
from pathlib import Path

from pydicom import dcmread
from pydicom.data import get_testdata_file

from tests.support import hl7
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_program, skip_or_fail
from tests.support.systemd import FakeSystemd, read_unit_settings, run_systemd_analyze
from tests.support.web import HTTP_SETTINGS, create_daemon_client, post_stow

_TRACED_CALL = re.compile(r"^\d+ +(\w+)\((.*)", re.MULTILINE)
_WRITING_CALL = re.compile(r"(mkdir|rename|unlink|rmdir|link|symlink|chmod|fchmod|mknod|utimens|truncate|creat)(at2?)?")
_PRIVATE_DEVICES = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
# Too frequent to trace, and their arguments matter to no setting. They are checked as if the daemon made them all.
_UNTRACED_CALLS = {"clock_nanosleep", "close", "fstat", "futex", "lseek", "poll", "pselect6", "read"}
_STRACE_OPTIONS = (
    "--daemonize",
    "--follow-forks",
    "--quiet=all",
    "--output=trace",
    "--seccomp-bpf",  # an untraced call then does not stop the process
    f"--trace=!{','.join(_UNTRACED_CALLS)}",
)


@cache
def expand_call_group(name):
    """Return the system calls for `name`, which is a system call or one of systemd's @groups."""
    if not name.startswith("@"):
        return {name}
    members = re.findall(r"^ +(@?[\w-]+)$", run_systemd_analyze("syscall-filter", name).stdout, re.MULTILINE)
    return set().union(*map(expand_call_group, members))


def list_allowed_calls(filter_lines):
    allowed = set()
    for line in filter_lines:
        calls = set().union(*map(expand_call_group, line.removeprefix("~").split()))
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    return allowed


def find_violations(trace, unit, writable_directories):
    """Return what the traced processes did that `unit` forbids, by the name of the setting."""
    calls = _TRACED_CALL.findall(trace)
    call_names = {name for name, _ in calls} | _UNTRACED_CALLS
    if os.geteuid() == 0:
        call_names.discard("fchown")  # SQLite calls it only as root
    opened_paths, written_paths = set(), set()
    for name, arguments in calls:
        is_open = name.startswith("open")
        if is_open:
            opened_paths.update(re.findall(r'"(.*?)"', arguments))
        if _WRITING_CALL.fullmatch(name) or (is_open and re.search("O_WRONLY|O_RDWR|O_CREAT", arguments)):
            written_paths.update(re.findall(r'"(.*?)"', arguments))
    address_families = set(re.findall(r"\bsocket\((\w+)", trace))
    traced_pids = set(re.findall(r"^\d+", trace, re.MULTILINE))
    violations = {
        "SystemCallFilter": call_names - list_allowed_calls(unit["SystemCallFilter"]),
        "RestrictAddressFamilies": address_families - set(unit["RestrictAddressFamilies"][-1].split()),
        "RestrictNamespaces": set(re.findall(r"CLONE_NEW\w+", trace)),
        "RestrictRealtime": set(re.findall(r"sched_set.*(SCHED_FIFO|SCHED_RR)", trace)),
        "PrivateDevices": {path for path in opened_paths if path.startswith("/dev/")} - _PRIVATE_DEVICES,
        "ProtectProc": set(re.findall(r'"/proc/(\d+)/', trace)) - traced_pids,
        "ProtectSystem": {
            path
            for path in written_paths - _PRIVATE_DEVICES
            if not any(map(Path(path).is_relative_to, writable_directories))
        },
    }
    if unit["ProcSubset"] == ["pid"]:
        violations["ProcSubset"] = {path for path in opened_paths if re.match(r"/proc/(?!self|\d)", path)}
    if unit["MemoryDenyWriteExecute"] == ["yes"]:
        violations["MemoryDenyWriteExecute"] = set(re.findall(r"(mprotect(?=.*PROT_EXEC)|PROT_WRITE.PROT_EXEC)", trace))
    return {setting: items for setting, items in violations.items() if items}


def test_daemon_stays_within_unit_sandbox(start_daemon, pacs, starter_bundle, tmp_path, cleanup):
    film_path = get_testdata_file("RG1_UNCR.dcm", download=False) or skip_or_fail("pydicom-data is not installed")
    systemd = cleanup.enter_context(closing(FakeSystemd()))
    unit = read_unit_settings("cxrd.service")
    writable_directories = [tmp_path / name for name in ("state", "cache", "tmp")]
    for directory in writable_directories:
        directory.mkdir()
    state_directory, cache_directory, temporary_directory = writable_directories
    variables = dict(
        assignment.replace("/var/cache/cxrd", str(cache_directory)).split("=") for assignment in unit["Environment"]
    )
    variables |= {
        "HOME": str(state_directory),
        "CACHE_DIRECTORY": str(cache_directory),
        "TMPDIR": str(temporary_directory),
        "NOTIFY_SOCKET": systemd.environment["NOTIFY_SOCKET"],
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    save_dataset(make_chest_film(), tmp_path / "in/film")
    daemon = start_daemon(
        bundle=starter_bundle,
        destinations=[build_destination(pacs.port, host="localhost")],
        watch=[{"path": "in", "settle_s": 0.1}],
        hl7={"port": 0},
        http=HTTP_SETTINGS,
        environment=variables,
        faults=None,
        wrapper=[require_program("strace"), *_STRACE_OPTIONS],
    )
    assert send_instances(daemon.port, dcmread(film_path)) == [0]
    daemon.wait_for_log("delivered", 2)
    daemon.wait_for_log(r"film \d (?:scored|skipped)", 2)
    with hl7.connect_mllp(int(daemon.wait_for_log(r"HL7 is served on \S+:(\d+)")[0])) as connection:
        assert hl7.exchange_message(connection, hl7.build_oru_message())
    with create_daemon_client(daemon) as client:
        assert post_stow(client, make_chest_film(2)).status_code == 200
        assert client.post("/v1/draft", json={"findings": "Small left pleural effusion."}).status_code == 200
        for path in ("/", "/console/films/1.jpg", "/metrics"):
            assert client.get(path).status_code == 200
    assert daemon.stop() == 0
    trace = (tmp_path / "trace").read_text()
    assert find_violations(trace, unit, writable_directories) == {}

    # Each setting that the unit leaves permissive is needed: restricting it produces a violation.
    unit["SystemCallFilter"].append("~@resources")
    unit |= {"ProcSubset": ["pid"], "MemoryDenyWriteExecute": ["yes"], "RestrictAddressFamilies": ["AF_INET"]}
    violations = find_violations(trace, unit, [cache_directory])
    assert "setpriority" in violations["SystemCallFilter"]
    assert "AF_UNIX" in violations["RestrictAddressFamilies"]
    assert str(state_directory / "ledger.sqlite") in violations["ProtectSystem"]
    if "OpenVINO" in daemon.log:
        assert "/proc/cpuinfo" in violations["ProcSubset"]
        assert violations["MemoryDenyWriteExecute"]
