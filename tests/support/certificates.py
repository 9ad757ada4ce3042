"""Throw-away certificates."""

import subprocess

from support.processes import program


def make_certificate(folder, names):
    """Self-signed. Returns the paths of the certificate and its key."""
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    options = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={names}"
    command = [program("openssl"), *options.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
