import ssl
import tomllib
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from cxrd.cli import app
from tests.support.certificates import CertificateAuthority
from tests.support.web import create_client, serve_http


class HttpUser(NamedTuple):
    """`table` is the user's entry in [[http.users]]."""

    table: dict
    password: str

    @property
    def credentials(self):
        return self.table["name"], self.password


@pytest.fixture(scope="session")
def create_user():
    """Return a function that runs `cxrd user`."""

    def run_user_command(*arguments):
        result = CliRunner().invoke(app, ["user", *arguments])
        (table,) = tomllib.loads(result.stdout)["http"]["users"]
        password = result.stderr.split()[-1]
        assert password not in result.stdout
        return HttpUser(table, password)

    return run_user_command


@pytest.fixture(scope="session")
def full_user(create_user):
    return create_user("ann")


@pytest.fixture(scope="session")
def metrics_user(create_user):
    return create_user("prometheus", "--may", "metrics")


@pytest.fixture(scope="module")
def secured_web(tmp_path_factory, full_user, metrics_user):
    """A server with TLS and both users, and a client that trusts its certificate."""
    directory = tmp_path_factory.mktemp("secured")
    credentials = CertificateAuthority(directory).create_credentials("cxrd.example")
    http_settings = {"users": [full_user.table, metrics_user.table], "tls": credentials.to_config(trusted=None)}
    tls_context = ssl.create_default_context(cafile=credentials.trusted)
    with serve_http(directory, http=http_settings) as web, create_client(web.url, verify=tls_context) as client:
        web.client = client
        yield web
