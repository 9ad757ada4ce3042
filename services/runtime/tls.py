"""Opens the certificates that a config names: the gateway's, and the cluster's own."""

import socket
import ssl
from pathlib import Path

import grpc

from triptych.connectors.tls import MutualTls, TlsError, TlsFiles
from triptych.runners.interface.errors import SetupError
from triptych.services.config.settings import Settings, Tls


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    try:
        # gRPC's own error names no cause. The password keeps OpenSSL from prompting for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert, tls.key, password="")
        pair = Path(tls.key).read_bytes(), Path(tls.cert).read_bytes()
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key"
        cause = cause if isinstance(error, ssl.SSLError) else str(error.strerror)
        raise SetupError(f"tls: cannot use {tls.cert} and {tls.key}: {cause}") from None
    return grpc.ssl_server_credentials([pair])


def open_cluster_tls(settings: Settings) -> MutualTls | None:
    if not (files := settings.cluster_tls):
        return None
    try:
        return MutualTls(TlsFiles(files.ca, files.cert, files.key))
    except TlsError as error:
        raise SetupError(f"cluster_tls: {error} (on {socket.gethostname()})") from None
