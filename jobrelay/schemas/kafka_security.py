"""How to log in to Kafka: the same for the servers' two clients and for an application's subscriber."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError, model_validator

from jobrelay.schemas.errors import SettingsError


class KafkaSecurity(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True)

    tls: bool | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    username: str | None = None
    password: SecretStr | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if bool(self.username) != bool(self.password):
            raise ValueError("set both username and password, or neither")
        if "sasl_mechanism" in self.model_fields_set and not self.username:
            raise ValueError("sasl_mechanism needs a username and a password")
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("set both cert_file and key_file, or neither")
        if self.key_password and not self.key_file:
            raise ValueError("key_password needs a key_file")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file need TLS, so tls cannot be false")
        return self

    @property
    def uses_tls(self) -> bool:
        """TLS is on whenever there is a login or a certificate, unless `tls` is set to false."""
        return bool(self.username or self.ca_file or self.cert_file) if self.tls is None else self.tls

    @property
    def protocol(self) -> str:
        return ("SASL_" if self.username else "") + ("SSL" if self.uses_tls else "PLAINTEXT")

    def librdkafka_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"security.protocol": self.protocol}
        if self.uses_tls:
            options |= {
                "ssl.endpoint.identification.algorithm": "https",
                # Use Python's certificate authorities, as aiokafka does, so that both clients trust the same.
                "ssl.ca.location": self.ca_file or ssl.get_default_verify_paths().cafile,
                "ssl.certificate.location": self.cert_file,
                "ssl.key.location": self.key_file,
                "ssl.key.password": self.key_password and self.key_password.get_secret_value(),
            }
        if self.password:
            options |= {
                "sasl.mechanism": self.sasl_mechanism,
                "sasl.username": self.username,
                "sasl.password": self.password.get_secret_value(),
            }
        return {name: str(value) for name, value in options.items() if value}


def read_security(given: Mapping[str, Any], environ: Mapping[str, str]) -> KafkaSecurity:
    """Read a subscriber's settings from its arguments or, given none, from the `JOBRELAY_KAFKA__` variables."""
    variables = {name: environ.get(f"JOBRELAY_KAFKA__{name.upper()}") for name in KafkaSecurity.model_fields}
    try:
        return KafkaSecurity.model_validate(given or {name: value for name, value in variables.items() if value})
    except ValidationError as error:
        problems = [" ".join([*map(str, it["loc"]), it["msg"].removeprefix("Value error,")]) for it in error.errors()]
        raise SettingsError(f"The Kafka settings are wrong: {'; '.join(map(str.strip, problems))}.") from None


# librdkafka has no codes for these causes, so its words are matched. Trying again cannot fix any of them.
_REFUSALS = {
    "certificate verify failed": "Kafka's certificate is not trusted, or is for another host name. "
    "Check kafka.ca_file and the names in kafka.bootstrap_servers",
    "alert certificate required": "Kafka wants a client certificate. Set kafka.cert_file and kafka.key_file",
    "alert bad certificate": "Kafka wants a client certificate that it trusts. Check kafka.cert_file",
    "alert certificate unknown": "Kafka does not trust the client certificate. Check kafka.cert_file",
    "alert unknown ca": "Kafka does not trust the client certificate. Check kafka.cert_file",
    "unsupported sasl mechanism": "Kafka does not offer this way to log in. Check kafka.sasl_mechanism",
    "authentication failed": "Kafka refuses the login. Check kafka.username, kafka.password and kafka.sasl_mechanism",
}


def refusal_in(complaint: str) -> str | None:
    """Return the cause and the fix, if this error of librdkafka's means that a setting is wrong."""
    advice = next((advice for sign, advice in _REFUSALS.items() if sign in complaint.lower()), None)
    return advice and f"{advice}. ({complaint})"
