"""Recognising credentials by their names and shapes, so that a run stores none."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from dasktrain.spec.settings import KeyPath

WAY_BY_SECRETS = (
    "which the run would store for all its readers. Export it as an environment variable instead; "
    "the top-level key secrets, as in `secrets: [HF_TOKEN]`, passes it on to trials"
)
LONG_SECRET = 8
"""From this length on, a value is not expected to occur by chance."""

_CREDENTIAL_NAME = re.compile(
    r"(.*_)?(\w*password|passwd|passphrase|secret"
    r"|(api|access|secret|private|account|auth|license|wandb|kaggle|comet|openai)_?key"
    r"|(hf|hub|hugging_?face|auth|oauth|access|api|github|gh|gitlab|slack|bot|bearer|refresh"
    r"|session|secret|private|sas|wandb|neptune|comet|mlflow|tracking|telegram|discord)_?token)"
)
_OTHER_TOKEN_NAME = re.compile(
    r"(?!(.*_)?(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|image)_)(.*_)?token"
)
_NO_LITERAL = re.compile(r"[${<`~/]|\.\.?/|.{0,4}$|false$", re.IGNORECASE)
"""A reference such as `$TOKEN` or `${oc.env:TOKEN}`, a path, or a switch."""
_UNLIKE_A_WORD = re.compile(r"(?=.*[A-Z\d])(?![\d.]+$)[\w.:+/=-]{8,}")
_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}"
    r"|sk-(?=[\w-]{0,40}[A-Z])[\w-]{32}|xox[abps]-[\w-]{20}|A[KS]IA[A-Z0-9]{16}\b|wandb_v1_\w{30})"
    r"|BEGIN [A-Z ]{0,20}PRIVATE KEY-"
    r"|://[^\s/:@\[]{0,200}:(?![${]|\d{1,5}/)[^\s@]{1,500}@"  # a password in a URL
    r"|[?&](?i:sig|x-amz-signature|x-goog-signature)=\w"
    r"|(?i:authorization: *(bearer|basic|token) +)\w"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=([\w.-]{1,100}+)["']?(?:=|: +)["']?([^\s"'&;,}]{1,200})"""
    r"""|--([\w.-]{1,100}+) +["']?([^\s"'-][^\s"']{0,200}))"""
)
_CREDENTIAL_FILE = re.compile(
    r"(.*/)?((secrets|credentials)/.*|\.env(\..*)?|[._]netrc|\.pgpass|\.git-credentials|rclone\.conf"
    r"|id_(rsa|dsa|ecdsa|ed25519)|(kaggle|auth|token)\.json|[^/]*\.(pem|p12|pfx)"
    r"|([^/]*[._-])?(secrets?|credentials?|creds|passwords?|api[_-]?keys?|service[_-]?account)"
    r"(([._-][^/]*)?\.(json|ya?ml|toml|ini|cfg|conf|txt|env))?)",
    re.IGNORECASE,
)


def is_credential(name: str, value: object) -> bool:
    """Whether a key or a variable of this name and value is one. `pad_token: "<pad>"` is not."""
    if type(value) not in (str, int) or _NO_LITERAL.match(text := str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if _CREDENTIAL_NAME.fullmatch(words):
        return isinstance(value, str) or "password" in words
    return bool(_OTHER_TOKEN_NAME.fullmatch(words) and _UNLIKE_A_WORD.fullmatch(text))


def holds_credential(text: str) -> bool:
    """Whether a URL, a command line or any other text has a credential in it."""
    pairs = (filter(None, found.groups()) for found in _ASSIGNMENT.finditer(text))
    return bool(_SHAPES.search(text)) or any(is_credential(*pair) for pair in pairs)


def credential_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if len(value) >= LONG_SECRET and is_credential(name, value)
    }


def credentials_in(data: Any, path: KeyPath = (), name: str = "") -> Iterator[KeyPath]:
    """The keys of a pipeline that hold a credential."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from credentials_in(value, (*path, key), name if key == "choice" else str(key))
    elif isinstance(data, list):
        for position, value in enumerate(data):
            before = data[position - 1] if position else None
            is_flags_value = isinstance(before, str) and before.startswith("--")
            if is_flags_value and holds_credential(f"{before} {value}"):
                yield (*path, position)
            else:
                yield from credentials_in(value, (*path, position), name)
    elif is_credential(name, data) or (isinstance(data, str) and holds_credential(data)):
        yield path


def is_credential_file(name: str, content: bytes) -> bool:
    """`name` is a path from the project. A program is none, since trials run the stored copy."""
    if name.endswith((".py", ".sh")) or content.startswith(b"#!"):
        return False
    return bool(_CREDENTIAL_FILE.fullmatch(name)) or b"PRIVATE KEY-----" in content
