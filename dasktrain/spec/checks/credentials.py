"""Recognising credentials by name and by format, so that a run never stores one."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.document import Document
from dasktrain.spec.schema.settings import KeyPath

_ADVICE = (
    "which the run would store for all its readers. Export it as an environment variable instead; "
    "the top-level key secrets, as in `secrets: [HF_TOKEN]`, passes it on to trials and to notify"
)
LONG_SECRET = 8
"""The minimum length at which a secret's value is unlikely to occur in other text by chance."""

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
"""Matches values that are not secrets: references such as `$TOKEN`, paths, and short words."""
_UNLIKE_A_WORD = re.compile(r"(?=.*\d|(?=.*[A-Z]).{12})(?![\d.]+$)[\w.:+/=-]{8,}")
_KNOWN_FORMATS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}"
    r"|sk-(?=[\w-]{0,40}[A-Z])[\w-]{32}|xox[abps]-[\w-]{20}|A[KS]IA[A-Z0-9]{16}\b|wandb_v1_\w{30})"
    r"|BEGIN [A-Z ]{0,20}PRIVATE KEY-"
    r"|://[^\s/:@\[]{0,200}:(?![${]|\d{1,5}/)[^\s@]{1,500}@(?!sha256:)"  # a password in a URL
    r"|[?&](?i:sig|x-amz-signature|x-goog-signature)=\w"
    r"|(hooks\.slack\.com/\w+|discord(app)?\.com/api/webhooks|webhook\.office\.com)/[\w/@-]{20}"
    r"|api\.telegram\.org/bot\d+:\w"
    r"|(?i:authorization: *(bearer|basic|token) +)\w"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=([\w.-]{1,100}+)["']?(?:=|: +)["']?([^\s"'&;,}]{1,200})"""
    r"""|--([\w.-]{1,100}+) +["']?([^\s"'-][^\s"']{0,200}))"""
)
_REST_OF_A_WORD = re.compile(r"[^\s\"'`]*")
_NAME_AND_VALUE = re.compile(
    r"""(?<![\w-])(?=-{0,2}(?P<name>\w[\w-]{0,100}+)["']?\]?(?:: *str)?"""
    r"""(?: *(?P<sign>[=:]) *|, *(?:(?:type=\w+, *)?default=)?| +)"""
    r"""(?P<quote>["']?)(?P<value>[^\s"']{1,500}+)(?P=quote))"""
)
"""Matches `name = "value"`, `NAME=value`, `--name value`, and `"NAME", "value"` as in `getenv`."""
_LETTERS_AND_DIGITS = re.compile(r"(?=.*\d)(?=.*[a-z])[^(){}\[\]]{8,}")
_LONG_KEY = re.compile(r"[0-9a-f]{32,}")
_ONLY_CREDENTIALS = re.compile(
    r"(.*/)?(\.env(\..*)?|[._]netrc|\.pgpass|\.git-credentials|rclone\.conf|[^/]*\.(pem|p12|pfx)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|(kaggle|auth|token)\.json|(secrets|credentials)\.(json|ya?ml|toml))",
    re.IGNORECASE,
)
_CREDENTIAL_FILE = re.compile(
    rf"{_ONLY_CREDENTIALS.pattern}|(.*/)?((secrets|credentials)/.*"
    r"|([^/]*[._-])?(secrets?|credentials?|creds|passwords?|api[_-]?keys?|service[_-]?account)"
    r"(([._-][^/]*)?\.(json|ya?ml|toml|ini|cfg|conf|txt|env))?)",
    re.IGNORECASE,
)


def is_credential(name: str, value: object) -> bool:
    """Whether a setting or variable looks like a credential. `pad_token: "<pad>"` does not."""
    if type(value) not in (str, int) or _NO_LITERAL.match(text := str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name[-100:]).lower()
    if _CREDENTIAL_NAME.fullmatch(words):
        return isinstance(value, str) or "password" in words
    return bool(_OTHER_TOKEN_NAME.fullmatch(words) and _UNLIKE_A_WORD.fullmatch(text))


def _holds_credential(text: str) -> bool:
    """Whether a URL, a command line or any other text has a credential in it."""
    pairs = (filter(None, found.groups()) for found in _ASSIGNMENT.finditer(text))
    return bool(_KNOWN_FORMATS.search(text)) or any(is_credential(*pair) for pair in pairs)


def credential_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if len(value) >= LONG_SECRET and is_credential(name, value)
    }


def may_be_secret(name: str, value: str, secrets: Collection[str]) -> bool:
    """Whether an environment variable is one of `secrets`, holds one, or looks like one."""
    return name in secrets or any(_found(value, (), name, _secret_values(secrets)))


def refuse_credentials(document: Document, keys: Mapping[str, Any]) -> None:
    """Raise `InputError` if a pipeline's `keys` contain a credential or a secret's value."""
    names = keys.get("secrets")
    values = _secret_values(names if isinstance(names, list) else ())
    # The `track` key is skipped, since its validator gives more specific advice.
    for path, what in _found({k: v for k, v in keys.items() if k != "track"}, (), "", values):
        # The location of a `--set` key includes its value, which the error must not show.
        places = {key: place.partition("=")[0] for key, place in document.places.items()}
        raise Document(document.label, document.data, places).error(path, f"{what}, {_ADVICE}")


def refuse_credential_in(flag: str, value: Any, name: str = "") -> None:
    for _, what in _found(value, (), name, _secret_values(())):
        raise InputError(f"{flag}: {what}, {_ADVICE}")


def _secret_values(secrets: Collection[Any]) -> dict[str, str]:
    """The secret environment variables whose values are too long to occur by chance."""
    undeclared = credential_variables(os.environ).items()
    values = {name: value for name, value in undeclared if len(value) >= 2 * LONG_SECRET}
    values |= {name: value for name, value in os.environ.items() if name in secrets}
    return {name: value for name, value in values.items() if len(value) >= LONG_SECRET}


def _found(
    data: Any, path: KeyPath, name: str, values: Mapping[str, str]
) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(data, dict):
        for key, item in data.items():
            yield from _found(item, (*path, key), name if key == "choice" else str(key), values)
    elif isinstance(data, list | tuple):
        for position, item in enumerate(data):
            flag = data[position - 1] if position else None
            follows = isinstance(flag, str) and flag.startswith("--") and str(item)[:1] != "-"
            yield from _found(item, (*path, position), str(flag) if follows else name, values)
    elif is_credential(name, data) or (isinstance(data, str) and _holds_credential(data)):
        yield path, "looks like a credential"
    else:
        held = (variable for variable, value in values.items() if value in str(data))
        yield from ((path, f"holds the value of {variable}") for variable in held)


def is_credential_file(name: str, content: bytes) -> bool:
    """Whether the project file `name` seems to hold credentials, and must not be stored.

    Scripts never count, since trials run from the stored copy.
    """
    if name.endswith((".py", ".sh")) or content.startswith(b"#!"):
        return False
    return bool(_CREDENTIAL_FILE.fullmatch(name)) or b"PRIVATE KEY-----" in content


def credentials_in(text: str, *, is_python: bool) -> Iterator[tuple[int, int]]:
    """Where code or a configuration file spells out a credential, by its format or its name."""
    for found in _KNOWN_FORMATS.finditer(text):
        if "PRIVATE KEY" in found[0]:
            yield found.end(), max(found.end(), text.find("-----END", found.end()))
        elif not re.search("%s|[{]", found[0]):  # a template for a URL
            rest = _REST_OF_A_WORD.match(text, found.end())
            yield found.start(), rest.end() if rest else found.end()
    for found in _NAME_AND_VALUE.finditer(text):
        name, value = found["name"], found["value"]
        is_literal = found["quote"] or not is_python
        # A model's `first_token` is no credential, nor is the word after "password" in a sentence.
        is_stated = found["quote"] and found["sign"] and _CREDENTIAL_NAME.fullmatch(name.lower())
        is_likely = is_credential(name, value) and (
            is_stated or _LETTERS_AND_DIGITS.fullmatch(value)
        )
        if is_literal and (is_likely or (name == "key" and _LONG_KEY.fullmatch(value))):
            yield found.span("value")


def holds_only_credentials(name: str) -> bool:
    """Whether a file's name proves that it holds credentials. `passwords.txt` may be data."""
    return bool(_ONLY_CREDENTIALS.fullmatch(name))
