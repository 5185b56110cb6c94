"""The kinds of value that settings take."""

import ipaddress
import re
import shlex
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from jobrelay.schemas.names import NAME_PATTERN, TYPE_PATTERN

MIB = 1024 * 1024


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL that starts with https:// or http://")
    if parts.query or parts.fragment or parts.username:
        raise ValueError("must hold no user, query or fragment")
    return url.rstrip("/")


def _host_pattern(host: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]+", host):
        raise ValueError("must be a host name such as cdn.example.com or *.example.com, with no scheme or port")
    return host.lower()


def _origin(origin: str) -> str:
    """Spell it as a browser does: in lower case, and with no final slash or default port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().rstrip("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+-]*://(\*\.)?[a-z0-9.-]+(:[0-9]+|:\*)?", origin):
        raise ValueError("must be an origin such as https://app.example.com or https://*.example.com, with no path")
    return origin


def shaped(pattern: str, shape: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {shape}")
        return text

    return AfterValidator(check)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _split_list(value: object) -> object:
    """Accept a list written as one string, which is the only way an environment variable can give it."""
    return re.findall(r"""[^\s,\[\]"']+""", value) if isinstance(value, str) else value


def split_command(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_split_list)]
TopicName = Annotated[str, shaped(r"[A-Za-z0-9._-]{1,120}", "up to 120 letters, digits, `.`, `-` and `_`")]
TypePattern = Annotated[str, shaped(TYPE_PATTERN, "a type such as image/png or image/*")]
HeaderName = Annotated[str, shaped(r"[A-Za-z0-9_-]+", "a header's name")]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
HostPattern = Annotated[str, AfterValidator(_host_pattern)]
Origin = Annotated[str, AfterValidator(_origin)]
Name = Annotated[str, shaped(NAME_PATTERN, "up to 63 letters, digits, `-` and `_`")]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Positive = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)
