"""A certificate authority for tests, which issues credentials as PEM files."""

import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

SERVER, CLIENT = x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH


@dataclass(frozen=True)
class Credentials:
    certificate: Path
    key: Path
    trusted: Path

    def to_config(self, **overrides):
        """Return a `tls` table for cxrd's configuration."""
        return vars(self) | overrides

    def create_context(self, *, server=False, version=None):
        """Return a context for a peer of cxrd, limited to the TLS `version` if one is given."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate, self.key)
        context.load_verify_locations(self.trusted)
        if version:
            context.minimum_version = context.maximum_version = version
        return context

    @property
    def dcmtk_options(self):
        return ["--enable-tls", self.key, self.certificate, "--add-cert-file", self.trusted, "--require-peer-cert"]


class CertificateAuthority:
    """Writes its files to `directory`. `validity_days` is the first and last day of validity, relative to today."""

    def __init__(self, directory, name="authority", validity_days=(-1, 365)):
        self._directory = directory
        self._issuer_name = _make_subject_name(name)
        self._key = ec.generate_private_key(ec.SECP256R1())
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        self.certificate = self._write_certificate(name, self._key, validity_days, [constraints])

    def create_credentials(
        self,
        name,
        *,
        validity_days=(-1, 365),
        uses=(SERVER, CLIENT),
        rsa_bits=None,
        passphrase=None,
        has_alternative_names=True,
    ):
        """Issue a certificate with the common name `name`. Its alternative names are `name` and 127.0.0.1."""
        key = rsa.generate_private_key(65537, rsa_bits) if rsa_bits else ec.generate_private_key(ec.SECP256R1())
        extensions = [x509.ExtendedKeyUsage(uses)]
        if has_alternative_names:
            names = [x509.DNSName(name), x509.IPAddress(ip_address("127.0.0.1"))]
            extensions.append(x509.SubjectAlternativeName(names))
        certificate_path = self._write_certificate(name, key, validity_days, extensions)
        encryption = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        key_path = self._directory / f"{name}.key"
        key_path.touch(mode=0o600)
        key_path.write_bytes(
            key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        return Credentials(certificate_path, key_path, self.certificate)

    def _write_certificate(self, name, key, validity_days, extensions):
        not_before, not_after = (datetime.now(UTC) + timedelta(days=days) for days in validity_days)
        serial_number = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            self._issuer_name, _make_subject_name(name), key.public_key(), serial_number, not_before, not_after
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        path = self._directory / f"{name}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return path


def _make_subject_name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
