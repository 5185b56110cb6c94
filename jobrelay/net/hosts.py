"""Which hosts and addresses an outbound call may reach."""

import ipaddress
from collections.abc import Iterable
from typing import Self
from urllib.parse import urlsplit

from jobrelay.net.urls import host_in, parse_url
from jobrelay.schemas.errors import SettingsError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def host_of(url: str) -> str:
    """The host of a URL that comes from the settings, or that has been checked."""
    try:
        return host_in(parse_url(url))
    except ValueError:
        raise SettingsError(f"The URL at {urlsplit(url).hostname!r} is not valid. Check its host and port.") from None


class HostRules:
    """The hosts that one client may call.

    `named` hosts come from the operator, and one that has no wildcard may resolve to a private address. `public` hosts
    never may. With `any_https`, every other public host is allowed too, but only over HTTPS.
    """

    def __init__(self, named: Iterable[str] = (), public: Iterable[str] = (), *, any_https: bool = False) -> None:
        self.any_https = any_https
        self._named = frozenset(named)
        self._exact = self._named | frozenset(public)
        self._suffixes = tuple(pattern[1:] for pattern in self._exact if pattern.startswith("*"))

    @classmethod
    def only_host_of(cls, url: str) -> Self:
        return cls([host_of(url)])

    def allows(self, host: str) -> bool:
        return bool(host) and (host in self._exact or host.endswith(self._suffixes))

    def may_be_private(self, host: str) -> bool:
        return host in self._named


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    return ip.is_global and not ip.is_multicast
