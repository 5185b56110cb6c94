"""How to log in to Kafka: the same for the servers' two clients and for an application's subscriber."""

import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError, model_validator

from jobrelay.schemas.errors import SettingsError

# Azure drops a connection that has been idle for 240 seconds, and AWS's load balancers after 350, and tell neither end.
# TCP's own probes start too late for that. So a request keeps one connection in use, and the others are closed in time.
KEEP_ALIVE = {
    "socket.keepalive.enable": "true",
    "topic.metadata.refresh.interval.ms": "60000",
    "connections.max.idle.ms": "180000",
}

# Each way to log in: its mechanisms, the settings that it needs, and those that it may have.
_LOGINS: list[tuple[set[str], set[str], set[str]]] = [
    ({"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"}, {"username", "password"}, set()),
    (
        {"OAUTHBEARER"},
        {"oauth_token_url", "oauth_client_id", "oauth_client_secret"},
        {"oauth_scope", "oauth_extensions"},
    ),
    ({"OAUTHBEARER"}, {"oauth_token_file"}, {"oauth_extensions"}),
    ({"AWS_MSK_IAM"}, {"aws_region"}, set()),
]
_EXTENSION = r"\s*(?!auth=)([A-Za-z]+)=([!-+\--~]+)\s*"


class KafkaSecurity(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True)

    tls: bool | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = "SCRAM-SHA-512"
    username: str | None = None
    password: SecretStr | None = None
    oauth_token_url: str | None = None
    oauth_client_id: str | None = None
    oauth_client_secret: SecretStr | None = None
    oauth_scope: str | None = None
    oauth_extensions: str | None = None
    oauth_token_file: Path | None = None
    aws_region: str | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if bool(self.username) != bool(self.password):
            raise ValueError("set both username and password, or neither")
        self._check_login()
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("set both cert_file and key_file, or neither")
        if self.key_password and not self.key_file:
            raise ValueError("key_password needs a key_file")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file need TLS, so tls cannot be false")
        if self.oauth_token_url and not re.fullmatch(
            r"https://\S+" if self.uses_tls else r"https?://\S+", self.oauth_token_url
        ):
            raise ValueError("oauth_token_url must start with https://, or with http:// if tls is false")
        if self.oauth_extensions and not re.fullmatch(f"{_EXTENSION}(,{_EXTENSION})*", self.oauth_extensions):
            raise ValueError("oauth_extensions must be name=value, or several with commas, with only letters in a name")
        if self.aws_region and not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", self.aws_region):
            raise ValueError("aws_region must be a region such as eu-west-1")
        return self

    def _check_login(self) -> None:
        given = {name for _, needed, optional in _LOGINS for name in needed | optional if getattr(self, name)}
        ways = [(needed, optional) for names, needed, optional in _LOGINS if self.sasl_mechanism in names]
        if stray := given.difference(*(needed | optional for needed, optional in ways)):
            fitting = next(names for names, needed, optional in _LOGINS if min(stray) in needed | optional)
            raise ValueError(f"{min(stray)} needs sasl_mechanism to be {' or '.join(sorted(fitting))}")
        if "sasl_mechanism" in self.model_fields_set and not any(it <= given <= it | more for it, more in ways):
            needs = "; or else ".join(", ".join(sorted(needed)) for needed, _ in ways)
            raise ValueError(f"sasl_mechanism needs {needs if self.uses_tokens else 'a username and a password'}")

    @property
    def uses_tokens(self) -> bool:
        return self.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM")

    @property
    def logs_in(self) -> bool:
        return bool(self.username) or self.uses_tokens

    @property
    def wire_mechanism(self) -> str:
        """MSK takes its IAM login as a bearer token."""
        return "OAUTHBEARER" if self.uses_tokens else self.sasl_mechanism

    @property
    def extensions(self) -> dict[str, str]:
        return dict(re.findall(_EXTENSION, self.oauth_extensions or ""))

    @property
    def uses_tls(self) -> bool:
        """TLS is on whenever there is a login or a certificate, unless `tls` is set to false."""
        return bool(self.logs_in or self.ca_file or self.cert_file) if self.tls is None else self.tls

    @property
    def protocol(self) -> str:
        return ("SASL_" if self.logs_in else "") + ("SSL" if self.uses_tls else "PLAINTEXT")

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
        if self.logs_in:
            options |= {
                "sasl.mechanism": self.wire_mechanism,
                "sasl.username": self.username,
                "sasl.password": self.password and self.password.get_secret_value(),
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
    "invalid_token": "Kafka refuses the token. Check kafka.oauth_scope, and the issuer and audience that Kafka expects",
    "access denied": "Kafka refuses the login. Check kafka.aws_region, and that IAM allows kafka-cluster:Connect",
    "extensions are invalid": "Kafka refuses the login. Check kafka.oauth_extensions",
    "authentication failed": "Kafka refuses the login. Check kafka.username, kafka.password and kafka.sasl_mechanism",
}


def refusal_in(complaint: str) -> str | None:
    """Return the cause and the fix, if this error of librdkafka's means that a setting is wrong."""
    advice = next((advice for sign, advice in _REFUSALS.items() if sign in complaint.lower()), None)
    return advice and f"{advice}. ({complaint})"
