"""Opens the certificates that a config names: the gateway's, and the cluster's own."""

import socket
import ssl
from pathlib import Path

import grpc

from triptych.connectors.tls import MutualTls, TlsError, TlsFiles
from triptych.runners.interface.errors import SetupError
from triptych.services.config.settings import ClusterSettings, Tls


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    try:
        # gRPC's own error names no cause. The password keeps OpenSSL from prompting for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert, tls.key, password="")
        key = Path(tls.key).read_bytes()
        certificate = Path(tls.cert).read_bytes()
    except OSError as error:
        cause = str(error.strerror)
        if isinstance(error, ssl.SSLError):
            cause = "they are not a PEM certificate and its unencrypted key"
        raise SetupError(f"tls: cannot use {tls.cert} and {tls.key}: {cause}") from None
    return grpc.ssl_server_credentials([(key, certificate)])


def open_cluster_tls(settings: ClusterSettings) -> MutualTls | None:
    if not (files := settings.cluster_tls):
        return None
    try:
        return MutualTls(TlsFiles(files.ca, files.cert, files.key))
    except TlsError as error:
        raise SetupError(f"cluster_tls: {error} (on {socket.gethostname()})") from None
