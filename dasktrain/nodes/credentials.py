"""The run's TLS credentials and the master's address, which the join file gives to nodes."""

from __future__ import annotations

import ipaddress
import socket
from datetime import UTC, datetime, timedelta

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.protocol.join_file import JoinFile, join_address, split_address
from dasktrain.store.layout import RunFolder

EVERY_INTERFACE = ("", "0.0.0.0", "::")


def new_credentials() -> tuple[str, str]:
    """A self-signed certificate and its private key. The certificate outlasts any run."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dasktrain")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))  # a node's clock may be behind
        .not_valid_after(datetime.now(UTC) + timedelta(days=36500))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), secret.decode()


def credentials(folder: RunFolder, *, is_copy: bool) -> JoinFile:
    """The credentials in the run's join file, which its nodes already have.

    A new run, a copied run, or one whose join file is lost gets new credentials.
    """
    try:
        if not is_copy:
            return JoinFile.read(folder.join)
    except (FileNotFoundError, InputError):
        pass
    return JoinFile("", *new_credentials())


def listen_error(address: str) -> OSError | None:
    """The error that listening at `address` gives, or `None` if a master can listen there."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return error
    return None


def advertise(known: JoinFile, host: str, port: int) -> JoinFile:
    """The join file of a master that listens at `host` and `port`."""
    if host not in EVERY_INTERFACE:
        return JoinFile(join_address(host, port), known.certificate, known.key)
    import psutil

    interfaces = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    ips = [entry.address for entry in interfaces if entry.family == socket.AF_INET]
    ips.sort(key=lambda ip: ipaddress.ip_address(ip).is_loopback)
    others = [join_address(ip, port) for ip in ips]
    return JoinFile(join_address(socket.gethostname(), port), known.certificate, known.key, others)


def write_join_file(folder: RunFolder, join: JoinFile) -> None:
    disk.write(folder.join, join.text(), mode=0o600, durable=True)
