"""The values of `env` and `secrets`, and how secrets are encrypted on their way to a node.

An external cluster's scheduler sees every message, and may not use TLS. A node therefore sends a
single-use public key, and the secrets come back encrypted to that key.
"""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dasktrain.errors import InputError

if TYPE_CHECKING:  # keeps pydantic out of a function's runner
    from dasktrain.spec.pipeline import PipelineSpec


@dataclass(frozen=True)
class Variables:
    """The environment variables that a pipeline gives its trials."""

    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, pipeline: PipelineSpec) -> Variables:
        """Read a pipeline's secrets from `os.environ`. Raises `InputError` if one is missing."""
        for position, name in enumerate(pipeline.secrets):
            if not os.environ.get(name):
                # A shell expands `secrets: [$HF_TOKEN]` to the value, which must not be shown.
                shown = f"item {position + 1}" if name in os.environ.values() else name
                raise InputError(
                    f"secrets: {shown} is not set, or is empty, in the environment of this "
                    "command; export it, or take it out of secrets"
                )
        return cls(pipeline.env, {name: os.environ[name] for name in pipeline.secrets})


class KeyPair:
    """One end of an X25519 key exchange."""

    def __init__(self) -> None:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def encrypt(self, secrets: Mapping[str, str], recipient: bytes) -> bytes:
        from cryptography.fernet import Fernet

        return self.public + Fernet(self._shared(recipient)).encrypt(json.dumps(secrets).encode())

    def decrypt(self, message: bytes) -> dict[str, str]:
        from cryptography.fernet import Fernet

        sender, content = message[: len(self.public)], message[len(self.public) :]
        return dict(json.loads(Fernet(self._shared(sender)).decrypt(content)))

    def _shared(self, other: bytes) -> bytes:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        agreed = self._private.exchange(X25519PublicKey.from_public_bytes(other))
        return base64.urlsafe_b64encode(HKDF(SHA256(), 32, None, b"secrets").derive(agreed))
