"""Runs the real HTTP server on an InProcessService, and builds requests for it."""

from base64 import b64encode
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from io import BytesIO
from unittest.mock import patch

import httpx

from cxrd.config.http import User
from cxrd.storage.database import open_database_exclusive
from cxrd.system.loop import WakeupEvent
from cxrd.web.server import WebServer
from cxrd.worker.film_rendering import render_film
from cxrd.worker.jobs import FindingsJob
from cxrd_models.results import Draft, Sentence
from cxrd_models.stage_metrics import StageMetrics
from tests.support.in_process_service import FakeWorker, InProcessService
from tests.support.processes import TIMEOUT_S

CREDENTIALS = ("tester", "password")
# An [http] table whose user has every permission. The clients of this module authenticate as that user.
HTTP_SETTINGS = {"port": 0, "users": [{"name": CREDENTIALS[0], "digest": User.hash_password(CREDENTIALS[1])}]}
AUTHORIZATION_LINE = f"Authorization: Basic {b64encode(':'.join(CREDENTIALS).encode()).decode()}\r\n"
BOUNDARY = b"cut-here"
MULTIPART_HEADERS = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={BOUNDARY.decode()}'}


@dataclass
class HttpHarness:
    service: InProcessService
    server: WebServer
    url: str
    client: httpx.Client

    @property
    def port(self):
        return self.client.base_url.port


class FakeRequestQueue:
    """Replaces WorkerRequestQueue, so that no worker process starts. It drafts by repeating the findings."""

    startup_error = None

    def __init__(self, name, worker, *, eager):
        pass

    def submit_job(self, job, priority_delay_s=0):
        if not isinstance(job, FindingsJob):
            return render_film(job, StageMetrics()), FakeWorker().start()
        return Draft(job.findings, (Sentence(job.findings, "findings"),)), FakeWorker().start()

    def wait_until_ready(self, stop_event):
        pass

    def close(self):
        pass


def create_client(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_S, **options)


def create_daemon_client(daemon, **options):
    """Wait until `daemon` is ready, and return a client for its HTTP server."""
    assert daemon.port
    address = daemon.wait_for_log(r"HTTP is served on (\S+)")[0]
    return create_client(f"http://{address}", **{"auth": CREDENTIALS} | options)


@contextmanager
def serve_http(directory, bundle=None, http=None, **settings):
    """Yield an HttpHarness. With a `bundle` the draft and preview workers are real, and otherwise they are faked."""
    with open_database_exclusive(directory / "state") as database:
        service = InProcessService(database)
        service.start(bundle=bundle or "none", http=HTTP_SETTINGS | (http or {}), **settings)
        config = service.config
        with nullcontext() if bundle else patch("cxrd.web.server.WorkerRequestQueue", FakeRequestQueue):
            server = WebServer(config, config.http, database, service.ingestor, service.worker)
        url = f"{'https' if config.http.tls else 'http'}://{server.address}"
        with closing(server), create_client(url, auth=CREDENTIALS) as client:
            server.wait_until_ready(WakeupEvent())
            server.start()
            yield HttpHarness(service, server, url, client)


def encode_dataset(dataset):
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def build_multipart_body(*parts):
    """Build a STOW-RS body. Each of `parts` is a dataset, or bytes that are sent unchanged."""
    files = [part if isinstance(part, bytes) else encode_dataset(part) for part in parts]
    part_header = b"--%s\r\nContent-Type: application/dicom\r\n\r\n" % BOUNDARY
    return b"".join(part_header + file + b"\r\n" for file in files) + b"--%s--\r\n" % BOUNDARY


def post_stow(client, *parts, path="/dicomweb/studies", **headers):
    return client.post(path, content=build_multipart_body(*parts), headers=MULTIPART_HEADERS | headers)
