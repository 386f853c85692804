"""The FastAPI dependencies through which routes use the daemon."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from sqlite3 import Connection
from typing import Annotated, cast

from fastapi import Depends, Request

from cxrd.config import Config
from cxrd.pipeline.state_machine import collect_study_identifiers, rank_instances
from cxrd.storage.database import Database, instances
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.spool import Spool
from cxrd.system.logs import format_error
from cxrd.web.search_tokens import SearchTokenStore
from cxrd.worker.jobs import FilmPixels, FilmPixelsJob, FindingsJob
from cxrd.worker.request_queue import WorkerRequestQueue
from cxrd_models.errors import CxrdError
from cxrd_models.results import Analysis, Draft, Provenance

# A draft's queue position is delayed in proportion to its length: short findings go first, and long ones never starve.
_CHARACTERS_PER_SECOND_OF_DELAY = 10_000
_NO_SCORED_FILM_NOTE = "The study has no scored film, so this draft rests on the findings alone."


class NotFoundError(CxrdError):
    """The requested record is not in the database, or has been purged."""


@dataclass(frozen=True)
class DraftResult:
    """`provenance` identifies the bundle that drafted. `analysis` is what the findings were compared with, if any."""

    draft: Draft
    provenance: Provenance
    analysis: Analysis | None


@dataclass(frozen=True)
class Services:
    """The parts of the daemon that routes use. Every method blocks.

    `database` is the daemon's own connection, for short writes only. Call `notify_daemon` after a write that gives
    the daemon work.
    """

    config: Config
    database: Database
    notify_daemon: Callable[[], None]
    draft_queue: WorkerRequestQueue
    preview_queue: WorkerRequestQueue
    spool: Spool | None = None
    # Tests the connections, and returns the names of the destinations that have not answered yet.
    check_destinations: Callable[[], list[str]] = list
    search_tokens: SearchTokenStore = field(default_factory=SearchTokenStore)

    def find_storage_error(self) -> str | None:
        """Test a write to the database and the spool, whose failure the database itself cannot record."""
        try:
            self.database.check_writable()
            if self.spool:
                self.spool.check_writable()
        except (OSError, sqlite3.Error) as error:
            return f"Nothing can be stored in {self.config.state_dir}, so senders are refused: {format_error(error)}."
        return None

    @contextmanager
    def open_read_transaction(self) -> Iterator[Connection]:
        """Open a transaction on a separate read-only connection, which neither blocks nor waits for a writer."""
        with closing(Database(self.database.directory, write=False)) as database, database.transaction() as db:
            yield db

    def draft_impression(self, findings: str, study_id: int | None) -> DraftResult:
        """Draft an impression from `findings`, and compare them with the deciding film of `study_id`, if given.

        Raises FindingsDeclinedError, QueueFullError or DeviceError.
        """
        ranked_instances = []
        if study_id is not None:
            with self.open_read_transaction() as db:
                ranked_instances = rank_instances(instances.list_scored(db, study_id), None)
        deciding_analysis = next((analysis for _, analysis in ranked_instances), None)
        study_identifiers = collect_study_identifiers(instance for instance, _ in ranked_instances)

        job = FindingsJob(findings, study_identifiers, deciding_analysis)
        draft, provenance = self.draft_queue.submit_job(job, len(findings) / _CHARACTERS_PER_SECOND_OF_DELAY)
        if study_id is not None and deciding_analysis is None:
            draft = replace(draft, notes=(*draft.notes, _NO_SCORED_FILM_NOTE))
        return DraftResult(draft, provenance, deciding_analysis)

    def render_preview(self, instance_id: int) -> bytes:
        """Return a reduced JPEG of the instance.

        Raises NotFoundError, FilmDeclinedError, FilmFailedError, QueueFullError or DeviceError.
        """
        jpeg, _ = self.preview_queue.submit_job(self._find_film_path(instance_id))
        return cast(bytes, jpeg)

    def read_pixels(self, instance_id: int) -> FilmPixels:
        """Return the instance at its full resolution and depth. Raises as `render_preview` does."""
        pixels, _ = self.preview_queue.submit_job(FilmPixelsJob(self._find_film_path(instance_id)))
        return cast(FilmPixels, pixels)

    def _find_film_path(self, instance_id: int) -> Path:
        with self.open_read_transaction() as db:
            instance = instances.find_instance(db, instance_id)
        if instance is None:
            raise NotFoundError(f"film {instance_id} does not exist, or retention has removed it")
        return self.database.directory / instance.path


async def get_services(request: Request) -> Services:
    return cast(Services, request.app.state.services)


async def get_actor(request: Request) -> Actor:
    """Return the user that SecurityMiddleware authenticated."""
    return cast(Actor, request.scope["user"])


ServicesDependency = Annotated[Services, Depends(get_services)]
ActorDependency = Annotated[Actor, Depends(get_actor)]
