"""The HTTP server: drafts, study lookup, health, metrics, STOW-RS and the console. It needs the `http` extra."""

from importlib.util import find_spec

from cxrd_models.errors import SetupError

if not all(map(find_spec, ("fastapi", "prometheus_client", "python_multipart", "uvicorn"))):
    raise SetupError("[http] needs the `http` extra; install cxrd[http]")
