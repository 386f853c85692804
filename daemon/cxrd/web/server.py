"""Builds the FastAPI application, and runs uvicorn on a thread of the daemon."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from ssl import SSLContext

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBasic
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cxrd.config import Config, HttpConfig
from cxrd.implementation import VERSION
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.intake.stow_rs import routes as stow_rs_routes
from cxrd.net.connection_limiter import MAX_PENDING_CONNECTIONS
from cxrd.net.tls import create_http_context
from cxrd.storage.database import Database
from cxrd.system.loop import WakeupEvent
from cxrd.web import api, console, metrics
from cxrd.web.connection_limits import LimitedListenSocket
from cxrd.web.dependencies import Services, get_actor
from cxrd.web.errors import ErrorResponse, build_error_response
from cxrd.web.security_middleware import SecurityMiddleware
from cxrd.worker.client import WorkerClient
from cxrd.worker.process import WorkerRole
from cxrd.worker.request_queue import WorkerRequestQueue

_SHUTDOWN_TIMEOUT_S = 1  # for requests that are in progress when the daemon stops


class WebServer:
    """The HTTP server. The constructor binds the port and starts loading the drafter, and `start` begins serving.

    The measurements of `analysis_worker` are added to the metrics. `notify_daemon` is called when a request has
    queued work in the database.
    """

    def __init__(
        self,
        config: Config,
        http_config: HttpConfig,
        database: Database,
        ingestor: SpoolingIngestor,
        analysis_worker: WorkerClient,
        notify_daemon: Callable[[], None] = lambda: None,
        check_destinations: Callable[[], list[str]] = list,
    ) -> None:
        tls_context = create_http_context(http_config)
        with ExitStack() as stack:
            listen_socket = stack.enter_context(LimitedListenSocket(http_config))
            draft_worker = WorkerClient(WorkerRole.DRAFTS, config.bundle, config.cache_dir, http_config.draft_timeout_s)
            preview_worker = WorkerClient(WorkerRole.PREVIEWS, config.bundle, config.cache_dir, config.film_timeout_s)
            draft_queue = stack.enter_context(closing(WorkerRequestQueue("drafts", draft_worker, eager=True)))
            preview_queue = stack.enter_context(closing(WorkerRequestQueue("previews", preview_worker, eager=False)))
            self._services = Services(
                config, database, notify_daemon, draft_queue, preview_queue, ingestor.spool, check_destinations
            )

            app = _create_app(http_config, self._services, ingestor, listen_socket)
            for worker in (analysis_worker, draft_worker, preview_worker):
                worker.on_response = app.state.metrics.record_response
            self._server = _create_uvicorn_server(app, listen_socket, tls_context)
            self._thread = threading.Thread(target=self._server.run, args=([listen_socket],), name="http", daemon=True)

            host = f"[{http_config.host}]" if ":" in http_config.host else http_config.host
            self.address = f"{host}:{listen_socket.getsockname()[1]}"
            self._exit_stack = stack.pop_all()

    def wait_until_ready(self, stop_event: WakeupEvent) -> None:
        """Block until the drafter has loaded. Raises if loading fails, or if `stop_event` is stopped first."""
        self._services.draft_queue.wait_until_ready(stop_event)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        with self._exit_stack:
            if self._thread.is_alive():
                self._thread.join(2 * _SHUTDOWN_TIMEOUT_S)


def _create_app(
    http_config: HttpConfig, services: Services, ingestor: SpoolingIngestor, listen_socket: LimitedListenSocket
) -> FastAPI:
    async def handle_error(_: Request, error: Exception) -> Response:
        return build_error_response(error)

    app = FastAPI(
        title="cxrd",
        summary="Drafts and results for chest X-rays. Research software, not a medical device.",
        version=VERSION,
        docs_url=None,  # Swagger UI and ReDoc load their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        # This only documents the scheme in OpenAPI. SecurityMiddleware verifies the credentials.
        dependencies=[Depends(HTTPBasic(auto_error=False))] if http_config.users else [],
        responses={"default": {"model": ErrorResponse, "description": "Refused or failed"}},
        exception_handlers={HTTPException: handle_error, RequestValidationError: handle_error},
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.services = services
    app.state.metrics = metrics.MetricsCollector(services)
    app.add_middleware(SecurityMiddleware, http_config, listen_socket)
    for router in (api.router, stow_rs_routes.create_router(ingestor, get_actor), metrics.router, console.router):
        app.include_router(router)
    return app


def _create_uvicorn_server(
    app: FastAPI, listen_socket: LimitedListenSocket, tls_context: SSLContext | None
) -> uvicorn.Server:
    async def close_expired_connections() -> None:
        listen_socket.limiter.close_expired()

    uvicorn_config = uvicorn.Config(
        app,
        loop="asyncio",  # uvloop would accept connections without calling LimitedListenSocket.accept.
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # URLs can hold patient identifiers.
        proxy_headers=False,
        server_header=False,
        backlog=MAX_PENDING_CONNECTIONS,
        callback_notify=close_expired_connections,
        timeout_notify=0,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    uvicorn_config.load()
    uvicorn_config.ssl = tls_context
    return uvicorn.Server(uvicorn_config)
