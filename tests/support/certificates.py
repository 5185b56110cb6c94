"""A private certificate authority, for servers and clients that speak TLS."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from jobrelay.local.files import write_private
from jobrelay.local.ports import LOOPBACK


class Authority:
    def __init__(self, folder, name="authority"):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = folder / f"{name}.crt"
        self.file.write_text(self._certificate(name, self._key, x509.BasicConstraints(ca=True, path_length=0)))

    def issue(self, name, password=None):
        """The files of a certificate and its key. It is good for 127.0.0.1, and not for `localhost`."""
        key = ec.generate_private_key(ec.SECP256R1())
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
        locked = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
        files = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        write_private(files[0], self._certificate(name, key, address))
        pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
        write_private(files[1], pem.decode())
        return files

    def _certificate(self, name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={it}") for it in (self._name, name))
        now, day = datetime.now(UTC), timedelta(days=1)
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        # Python checks for these from 3.13 on.
        is_authority = key is self._key
        draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        draft = draft.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        if is_authority:
            signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
            draft = draft.add_extension(signs_certificates, critical=True)
        signed = draft.add_extension(extension, critical=is_authority).sign(self._key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM).decode()
