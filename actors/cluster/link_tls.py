"""TLS inside every link, with nothing to set up.

Each member makes its own certificate and publishes it in the roster. A dialler trusts that one
certificate, so the database stands in for an authority, and no name or clock is involved.
"""

import datetime
import ssl
import tempfile

import trio

from cellkeep.actors import extras

_ALWAYS = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)


class Identity:
    def __init__(self) -> None:
        self.certificate, key = _self_signed()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.minimum_version, self._context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
        # `ssl` reads a key only from a file.
        with tempfile.NamedTemporaryFile("w") as file:
            print(key, self.certificate, file=file, flush=True, sep="")
            self._context.load_cert_chain(file.name)

    def answer(self, stream: trio.abc.Stream) -> trio.abc.Stream:
        return trio.SSLStream(stream, self._context, server_side=True, https_compatible=True)


def call(stream: trio.abc.Stream, certificate: str) -> trio.abc.Stream:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return trio.SSLStream(stream, context, https_compatible=True)


def _self_signed() -> tuple[str, str]:
    """A certificate and its key, as PEM."""
    extras.require("cryptography", "postgres")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=cellkeep member")
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_ALWAYS[0])
        .not_valid_after(_ALWAYS[1])
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM).decode(), private.decode()
