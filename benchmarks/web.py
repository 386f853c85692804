"""HTTP requests while the worker is busy with a backlog. Each time covers a whole request, and no findings repeat."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.inputs import create_disk_directory, make_films, read_examples
from benchmarks.targets import Target, make_limit_target, require
from benchmarks.timing import format_duration, print_table
from cxrd_models.drafting.prompt_builder import MAX_SECTION_CHARACTERS
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.processes import Daemon, query_database
from tests.support.web import HTTP_SETTINGS, MULTIPART_HEADERS, build_multipart_body, create_daemon_client, post_stow

BACKLOG_SIZE = 400
DRAFT_COUNT = 40
LARGE_REQUEST_COUNT = 3
GET_COUNT = 9
_SINGLE_DRAFT_TITLE = "A draft of an Open-i report"


def run(bundle_directory: Path) -> list[Target]:
    findings_texts = [example.draft_input.findings for example in read_examples("val")]
    stow_bodies = [build_multipart_body(film) for film in make_films(LARGE_REQUEST_COUNT, 2500, 3000)]
    with ExitStack() as stack:
        directory = stack.enter_context(create_disk_directory())
        daemon = Daemon(directory, bundle_directory.absolute(), http=HTTP_SETTINGS, faults=None)
        stack.callback(daemon.kill)
        client = stack.enter_context(create_daemon_client(daemon))
        pixels = make_chest_pixels()
        post_stow(client, *(make_chest_film(index, pixels=pixels) for index in range(BACKLOG_SIZE))).raise_for_status()

        def post_film(body: bytes) -> httpx.Response:
            return client.post("/dicomweb/studies", content=body, headers=MULTIPART_HEADERS)

        durations_by_title = _measure_drafts(client, findings_texts)
        durations_by_title["STOW-RS of a 15 MB film"] = _measure_requests(post_film, stow_bodies)
        for path in ("/v1/studies/1", "/healthz", "/metrics"):
            durations_by_title[f"`{path}`"] = _measure_requests(client.get, [path] * GET_COUNT)

        sql = f"SELECT 1 FROM instances WHERE status = 'queued' AND id <= {BACKLOG_SIZE}"
        has_backlog = bool(query_database(daemon.state_directory, sql))
        require(has_backlog, "The worker finished its backlog before the end. Increase BACKLOG_SIZE.")
        workers = psutil.Process(daemon.process.pid).children()
        (draft_worker,) = [worker for worker in workers if "drafts" in worker.cmdline()]
        memory_bytes = draft_worker.memory_full_info().uss
    rows = [
        [title, len(durations_s), format_duration(statistics.median(durations_s)), format_duration(max(durations_s))]
        for title, durations_s in durations_by_title.items()
    ]
    print_table(["During a backlog", "Requests", "Median", "Slowest"], rows)
    print(f"\nMemory of the draft worker: {memory_bytes / 1e6:.0f} MB")
    slowest_draft_ms = max(durations_by_title[_SINGLE_DRAFT_TITLE]) * 1e3
    return [make_limit_target("The slowest draft over HTTP during a backlog", 500, slowest_draft_ms, "ms")]


def _measure_drafts(client: httpx.Client, findings_texts: list[str]) -> dict[str, list[float]]:
    def measure_texts(texts: Sequence[str], thread_count: int = 1) -> list[float]:
        return _measure_requests(lambda text: client.post("/v1/draft", json={"findings": text}), texts, thread_count)

    unused_texts = iter(findings_texts)
    # From the second half, which `unused_texts` does not reach.
    long_texts = sorted(findings_texts[len(findings_texts) // 2 :], key=len)[-LARGE_REQUEST_COUNT:]
    return {
        _SINGLE_DRAFT_TITLE: measure_texts(list(islice(unused_texts, DRAFT_COUNT))),
        "The same, from 4 callers at once": measure_texts(list(islice(unused_texts, DRAFT_COUNT)), thread_count=4),
        f"The longest, of up to {len(long_texts[-1]):,} characters": measure_texts(long_texts),
        "Reports joined, 2,000 characters": measure_texts(
            [_join_texts(unused_texts, 2000) for _ in range(LARGE_REQUEST_COUNT)]
        ),
        f"Reports joined, {MAX_SECTION_CHARACTERS:,} characters": measure_texts(
            [_join_texts(unused_texts, MAX_SECTION_CHARACTERS)]
        ),
    }


def _join_texts(texts: Iterator[str], character_count: int) -> str:
    joined_text = next(texts)
    while len(joined_text) < character_count:
        joined_text += f" {next(texts)}"
    return joined_text[:character_count]


def _measure_requests(
    send_request: Callable[[Any], httpx.Response], inputs: Sequence[object], thread_count: int = 1
) -> list[float]:
    def measure_request(request_input: object) -> float:
        started_at = time.perf_counter()
        send_request(request_input).raise_for_status()
        return time.perf_counter() - started_at

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(measure_request, inputs))
