"""Builds an `ssl` context from Kafka's TLS settings."""

import ssl

from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.kafka_security import KafkaSecurity


def tls_context(security: KafkaSecurity) -> ssl.SSLContext | None:
    """The context verifies the certificate and the host name. Raises `SettingsError` for an unusable file."""
    if not security.uses_tls:
        return None
    # Python 3.13's default context is stricter, and refuses authorities that librdkafka accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(security.ca_file) if security.ca_file else context.load_default_certs()
    except OSError as error:
        raise SettingsError(f"kafka.ca_file: {security.ca_file} is no readable PEM file: {error.strerror}.") from None
    if security.cert_file:
        # Given no password at all, OpenSSL would ask for one at the terminal.
        password = security.key_password.get_secret_value() if security.key_password else ""
        try:
            context.load_cert_chain(security.cert_file, security.key_file, password)
        except OSError as error:
            raise SettingsError(
                f"kafka.cert_file and kafka.key_file must be readable PEM files that belong together, "
                f"with kafka.key_password if the key is encrypted: {error.strerror}."
            ) from None
    return context
