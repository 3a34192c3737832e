"""The settings file of `redan watch`, and the severity that it gives a source."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Literal

from redan.core.errors import InputError, listing, suggestion
from redan.core.toml import read_toml

Severity = Literal["info", "low", "medium", "high"]


@dataclass(frozen=True, kw_only=True)
class WatchSettings:
    """The keys of the file."""

    home: tuple[IPv4Network | IPv6Network, ...] = ()
    allow: tuple[IPv4Network | IPv6Network, ...] = ()
    # The detector's limits are divided by it.
    sensitivity: float = 1.0
    digest_hours: float = 0.0
    # Whether every alert is closed by an update, or only one whose source scanned the ports of several hosts.
    updates: bool = True
    format: Literal["redan", "ecs"] = "redan"
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"

    def severity(self, source: str) -> Severity:
        """An allowed scanner is "info". A source inside the home networks outranks one outside."""
        address = ip_address(source)
        if any(address in network for network in self.allow):
            return "info"
        if any(address in network for network in self.home):
            return "high"
        return "low" if self.home else "medium"


def read_settings(given: str | os.PathLike[str] | Mapping[str, object]) -> WatchSettings:
    """The settings in a TOML file, or in a mapping with the same keys."""
    where = "--settings" if isinstance(given, Mapping) else str(given)
    if not isinstance(given, Mapping):
        given = read_toml(Path(given))
    values = {key: _validated(key, value, where) for key, value in given.items()}
    settings = WatchSettings(**values)  # type: ignore[arg-type]
    if settings.digest_hours and not settings.home:
        raise InputError(f"{where}: the digest sums up sources outside the home networks. Set home.")
    return settings


def _validated(key: str, value: object, where: str) -> object:
    # A watch with no settings is spared this import.
    from pydantic import AfterValidator, Field, StrictBool, TypeAdapter, ValidationError

    networks = (
        tuple[Annotated[str, AfterValidator(lambda text: ip_network(text))], ...],
        'a list of addresses or networks with no host bits, such as ["10.0.0.0/8", "2001:db8::/32"]',
    )
    checks: dict[str, tuple[object, str]] = {
        "home": networks,
        "allow": networks,
        "sensitivity": (Annotated[float, Field(ge=0.1, le=4, strict=True)], "a number from 0.1 to 4"),
        "digest_hours": (Annotated[float, Field(ge=0, le=168, strict=True)], "0 to 168 hours"),
        "updates": (StrictBool, "true or false"),
        "format": (Literal["redan", "ecs"], '"redan" or "ecs"'),
        "metrics_port": (Annotated[int, Field(ge=1, le=65535, strict=True)], "a port"),
        "metrics_host": (Annotated[str, AfterValidator(lambda text: str(ip_address(text)))], "an IP address"),
    }
    if key not in checks:
        hint = suggestion(key, checks) or f" The keys are {listing(checks, len(checks))}."
        raise InputError(f"{where} has the unknown key {key!r}.{hint}")
    kind, wanted = checks[key]
    try:
        return TypeAdapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(f"{where}: {key} has {error.errors()[0]['input']!r}. Give {wanted}.") from None
