"""Mutual TLS between a cluster's services: their certificate files, checked and kept current."""

import contextlib
import logging
import math
import ssl
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import grpc

log = logging.getLogger(__name__)

# Replicas' addresses change, so a client looks for this DNS name in a replica's certificate.
SERVICE_NAME = "triptych"
RELOAD_SECONDS = 1  # The files are read again at most this often.


class TlsError(Exception):
    """A certificate file cannot be used. The message names the file."""


class TlsFiles(NamedTuple):
    """The paths of the CA's certificates, and of this node's certificate and key, all in PEM."""

    ca: str
    cert: str
    key: str

    def read(self) -> tuple[bytes, ...]:
        try:
            return tuple(Path(path).read_bytes() for path in self)
        except OSError as error:
            raise TlsError(f"cannot read {error.filename}: {error.strerror}") from None


class Credentials:
    """One version of the files, in the forms that gRPC and sockets take. Raises TlsError."""

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self.contents = files.read()
        self.server_context = self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        self.server_context.num_tickets = 0  # No client resumes a session.
        self.client_context = self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        for context in (self.server_context, self.client_context):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        self._check_handshake()
        ca, cert, key = self.contents
        self._check_key_type(cert)
        self.grpc_channel = grpc.ssl_channel_credentials(ca, key, cert)
        self.grpc_server = grpc.ssl_server_certificate_configuration([(key, cert)], ca)

    @cached_property
    def external_context(self) -> ssl.SSLContext:
        """A client's context for a server such as Valkey, which may also have a public CA."""
        return self._load(ssl.create_default_context())

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        ca, cert, key = self._files
        context.verify_mode = ssl.CERT_REQUIRED
        context.hostname_checks_common_name = False
        try:
            problem = f"{ca} holds no PEM certificate"
            context.load_verify_locations(ca)
            problem = f"{cert} holds no PEM certificate"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cert)
            problem = f"{key} is not the unencrypted PEM key of {cert}"
            context.load_cert_chain(cert, key, password="")  # So that OpenSSL does not prompt.
        except OSError as error:
            if getattr(error, "reason", None) in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL"):
                problem = f"{cert} has too short a key"
            raise TlsError(problem) from None
        return context

    def _check_handshake(self) -> None:
        """Plays both ends in memory, which checks the issuer, the dates, the name and the uses."""
        up = ssl.MemoryBIO()
        down = ssl.MemoryBIO()
        client = self.client_context.wrap_bio(down, up, server_hostname=SERVICE_NAME)
        server = self.server_context.wrap_bio(up, down, server_side=True)
        try:
            for end in (client, server):
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
            client.do_handshake()
            server.do_handshake()
        except ssl.SSLError as error:
            cause = getattr(error, "verify_message", error.reason).rstrip(".")
            raise TlsError(
                f"{self._files.cert} does not verify against {self._files.ca}: {cause}. It must be "
                f"a current certificate of that CA for the DNS name {SERVICE_NAME}, as both a "
                "server and a client"
            ) from None

    def _check_key_type(self, cert: bytes) -> None:
        """gRPC's handshake takes fewer types of key than OpenSSL's."""
        # Imported here, so that a replica without TLS starts without the package.
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric import ec, rsa

        match x509.load_pem_x509_certificate(cert).public_key():
            case rsa.RSAPublicKey():
                pass
            case ec.EllipticCurvePublicKey(curve=ec.SECP256R1() | ec.SECP384R1()):
                pass
            case _:
                raise TlsError(f"{self._files.key} must be a key of type RSA or P-256 or P-384")


class MutualTls:
    """A replica's credentials, which follow their files so that a renewal needs no restart."""

    def __init__(self, files: TlsFiles) -> None:
        """Raises TlsError."""
        self._files = files
        self._credentials = Credentials(files)
        self._lock = threading.Lock()
        self._read_at = -math.inf
        self._warning = ""

    def current(self) -> Credentials:
        """The newest credentials that were usable. The object changes only when the files do."""
        with self._lock:
            if time.monotonic() - self._read_at >= RELOAD_SECONDS:
                self._read_at = time.monotonic()
                self._reload()
            return self._credentials

    def _reload(self) -> None:
        try:
            if self._files.read() != self._credentials.contents:
                self._credentials = Credentials(self._files)
                log.info("New connections use the changed files of cluster_tls.")
            self._warning = ""
        except TlsError as error:  # A renewal may be half written.
            if str(error) != self._warning:
                log.warning("cluster_tls: %s. The earlier files stay in use.", error)
            self._warning = str(error)

    def server_credentials(self) -> grpc.ServerCredentials:
        in_use = self.current()

        def changed() -> Any:
            """gRPC asks before each handshake. None keeps what the server has."""
            nonlocal in_use
            before = in_use
            in_use = self.current()
            return None if in_use is before else in_use.grpc_server

        return grpc.dynamic_ssl_server_credentials(
            in_use.grpc_server, changed, require_client_authentication=True
        )
