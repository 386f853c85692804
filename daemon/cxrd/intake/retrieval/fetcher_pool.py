"""Fetches studies on several connections, so that the archive reads one study while it sends another."""

import threading
from collections.abc import Generator, Iterable, Sequence
from queue import SimpleQueue

from cxrd.intake.retrieval.study_fetcher import FetchResult, FetchTask, StudyFetcher


def fetch_concurrently(
    fetchers: Sequence[StudyFetcher], tasks: Iterable[FetchTask]
) -> Generator[FetchResult, None, None]:
    """Yield each task's result as it ends. An exception, or closing the generator, cancels the fetches in progress.

    A ThreadPoolExecutor would delay the process's exit until a stalled archive timed out.
    """
    idle_fetchers = list(reversed(fetchers))
    finished: SimpleQueue[tuple[StudyFetcher, FetchResult | BaseException]] = SimpleQueue()

    def run_task(fetcher: StudyFetcher, task: FetchTask) -> None:
        try:
            finished.put((fetcher, fetcher.fetch_study(task)))
        except BaseException as error:
            finished.put((fetcher, error))

    def wait_for_result() -> FetchResult:
        fetcher, result = finished.get()
        idle_fetchers.append(fetcher)
        if isinstance(result, BaseException):
            raise result
        return result

    try:
        for task in tasks:
            threading.Thread(target=run_task, args=(idle_fetchers.pop(), task), daemon=True).start()
            if not idle_fetchers:
                yield wait_for_result()
        while len(idle_fetchers) < len(fetchers):
            yield wait_for_result()
    finally:
        for fetcher in set(fetchers).difference(idle_fetchers):
            fetcher.cancel_fetch()
