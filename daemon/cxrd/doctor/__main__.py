"""`python -m cxrd.doctor FILE` runs every check on that configuration, and prints each result as a JSON line."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cxrd.config import Config, load_config
from cxrd.doctor import filesystem, models, network
from cxrd.doctor.archives import check_archive
from cxrd.doctor.check import Check, CheckFunction, run_check
from cxrd.doctor.decoders import check_decoders
from cxrd.doctor.destinations import NetworkDestination, check_destination
from cxrd.system.checks import CheckStatus
from cxrd.system.logs import start_logging
from cxrd_models.errors import SetupError

_FILESYSTEM_TIMEOUT_S = 30  # A network share whose server is down can block indefinitely.


@dataclass(frozen=True)
class _CheckDefinition:
    """`name` is released. `timeout_s` is None for a check that needs no timeout, or applies its own."""

    name: str
    function: CheckFunction
    timeout_s: float | None = None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(OSError):  # If a second copy of the models exhausts memory, the kernel must not kill the daemon.
        Path("/proc/self/oom_score_adj").write_text("1000")
    start_logging(logging.ERROR)
    for check in _run_all_checks(Path(sys.argv[1])):
        print(json.dumps(check.to_json_object()), flush=True)
    os._exit(0)  # A normal exit would join threads, and one may be blocked on a network share.


def _run_all_checks(config_path: Path) -> Iterator[Check]:
    try:
        config = load_config(config_path)
    except SetupError as error:
        hint = "correct it" if os.access(config_path, os.R_OK) else "let the daemon's user read it, or run `cxrd init`"
        yield Check("configuration", CheckStatus.FAILED, f"{error}; {hint}")
        yield from run_check("decoders", check_decoders)
        yield Check("all the rest", CheckStatus.SKIPPED, "the other checks need a valid configuration")
        return
    yield _check_configuration(config_path, config)
    yield from _run_concurrently(_list_concurrent_checks(config))
    # This is last because building a TensorRT engine takes minutes.
    yield from run_check("provider", partial(models.check_provider, config))


def _check_configuration(config_path: Path, config: Config) -> Check:
    if config.shadow:
        return Check("configuration", CheckStatus.OK, f"{config_path}, in shadow mode: nothing will be sent")
    if not config.destinations:
        return Check("configuration", CheckStatus.WARNING, f"{config_path} has no destination; add [[destinations]]")
    return Check("configuration", CheckStatus.OK, str(config_path))


def _list_concurrent_checks(config: Config) -> list[_CheckDefinition]:
    definitions = [
        _CheckDefinition("bundle", partial(models.check_bundle, config)),
        _CheckDefinition("decoders", check_decoders),
        _CheckDefinition("state", partial(filesystem.check_state_directory, config), _FILESYSTEM_TIMEOUT_S),
        _CheckDefinition("disk", partial(filesystem.check_disk, config), _FILESYSTEM_TIMEOUT_S),
        _CheckDefinition("ledger", partial(filesystem.check_database, config), _FILESYSTEM_TIMEOUT_S),
    ]
    for watch in config.watch:
        check_watch = partial(filesystem.check_watched_directory, config, watch)
        definitions.append(_CheckDefinition(f"watch {watch.name}", check_watch, _FILESYSTEM_TIMEOUT_S))
    definitions += [
        _CheckDefinition("listener", partial(network.check_dicom_listener, config), _FILESYSTEM_TIMEOUT_S),
        _CheckDefinition("listener TLS", partial(network.check_dicom_listener_tls, config)),
    ]
    for destination in config.destinations:
        timeout_s = None if isinstance(destination, NetworkDestination) else _FILESYSTEM_TIMEOUT_S
        check_function = partial(check_destination, config, destination)
        definitions.append(_CheckDefinition(f"destination {destination.name}", check_function, timeout_s))
    for archive in config.archives:
        definitions.append(_CheckDefinition(f"archive {archive.name}", partial(check_archive, config, archive)))
    if config.hl7:
        definitions.append(_CheckDefinition("hl7", partial(network.check_hl7_listener, config, config.hl7)))
    if config.http:
        definitions.append(_CheckDefinition("http", partial(network.check_http_listener, config, config.http)))
    return definitions


def _run_concurrently(definitions: list[_CheckDefinition]) -> Iterator[Check]:
    """Start every check on its own thread, and yield the results in the order of `definitions`."""
    executor = ThreadPoolExecutor(len(definitions))  # Never shut down, because that would wait for a blocked thread.
    futures = [executor.submit(run_check, definition.name, definition.function) for definition in definitions]
    for definition, future in zip(definitions, futures, strict=True):
        try:
            yield from future.result(definition.timeout_s)
        except TimeoutError:
            detail = f"timed out after {definition.timeout_s} s; check its disk or its file server"
            yield Check(definition.name, CheckStatus.FAILED, detail)


if __name__ == "__main__":
    main()
