"""Mutual TLS between the client, the scheduler and the workers."""

import os
import ssl
from typing import Any

from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.errors import WorkflowError

_FILES = "tls_ca_file", "tls_cert", "tls_key"


def security_of(options: ClusterOptions) -> Any:
    """Give Dask's Security object, or None for no TLS.

    The files come from the settings, else from GPU_ETL_TLS_CERT and its kin, else from Dask's configuration.
    """
    from distributed import Security

    files = {name: getattr(options, name) or os.environ.get(f"GPU_ETL_{name.upper()}") for name in _FILES}
    if not any(files.values()):
        return Security() if Security().tls_ca_file else None
    authority, cert, key = files.values()
    if not (authority and cert):
        raise WorkflowError("TLS needs both tls_ca_file and tls_cert; and tls_key, unless the key is in the latter.")
    for name, path in files.items():
        if path and not os.path.isfile(path):
            raise WorkflowError(f"{name}: there is no file {path}.")
    try:
        ssl.create_default_context(cafile=authority).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise WorkflowError(
            f"The TLS files cannot be used ({error}). They must be PEM, with a matching key and no password."
        ) from None
    roles = {
        f"tls_{role}_{kind}": path
        for role in ("client", "scheduler", "worker")
        for kind, path in (("cert", cert), ("key", key))
        if path
    }
    return Security(tls_ca_file=authority, require_encryption=True, **roles)


def scheduler_address(given: str, security: Any) -> str:
    """Give the address with its protocol, and refuse a protocol that does not suit the certificates.

    Having certificates never ends in a plain connection.
    """
    protocol, _, rest = given.rpartition("://")
    if protocol == "tls" and security is None:
        raise WorkflowError(f"{given} needs certificates. Give --tls-ca-file, --tls-cert and --tls-key.")
    if protocol == "tcp" and security is not None and security.require_encryption:
        raise WorkflowError(f"Certificates are given, but {given} is not encrypted. Write it as tls://{rest}.")
    return given if protocol else f"{'tls' if security else 'tcp'}://{rest}"
