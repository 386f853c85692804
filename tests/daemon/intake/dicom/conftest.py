import pytest

from tests.support.certificates import CertificateAuthority
from tests.support.storage_scp import connect_socket


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


@pytest.fixture
def tls(authority):
    """The listener's `tls` table."""
    return authority.create_credentials("cxrd").to_config()


@pytest.fixture
def modality_credentials(authority):
    return authority.create_credentials("room1.example")


@pytest.fixture
def open_connection(cleanup):
    """Return a function that connects to a port, over TLS if it gets a `context`, and sends `data`."""

    def connect_and_send(port, data=b"", *, context=None, source="127.0.0.1"):
        connection = cleanup.enter_context(connect_socket(port, source))
        if context:
            connection = cleanup.enter_context(context.wrap_socket(connection, server_hostname="cxrd"))
        connection.sendall(data)
        return connection

    return connect_and_send
