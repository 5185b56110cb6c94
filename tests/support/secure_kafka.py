"""A real Kafka as a team would run it: TLS from a private authority, logins, and an authorizer."""

import re
import secrets
from pathlib import Path

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from jobrelay.local.kafka import LocalKafka
from jobrelay.local.ports import LOOPBACK
from tests.support.certificates import Authority
from tests.support.waiting import eventually

USER = "jobrelay"
RESOURCES = {"Topic": "TOPIC", "Group": "GROUP", "TransactionalId": "TRANSACTIONAL_ID"}
OPERATIONS = {it.name.replace("_", ""): it for it in AclOperation}

# The plain listener is the administrator's. Later lines override earlier ones.
PROPERTIES = """\
listeners=PLAINTEXT://{host}:{client},CONTROLLER://{host}:{controller},LOGIN://{host}:{login},MUTUAL://{host}:{mutual}
advertised.listeners=PLAINTEXT://{host}:{client},LOGIN://{host}:{login},MUTUAL://{host}:{mutual}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_SSL,MUTUAL:SSL
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
ssl.keystore.type=PEM
ssl.keystore.location=broker.pem
ssl.truststore.type=PEM
ssl.truststore.location=authority.crt
listener.name.mutual.ssl.client.auth=required
ssl.principal.mapping.rules=RULE:^CN=(.*)$/$1/
sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN
listener.name.login.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.login.plain.sasl.jaas.config=\\
  org.apache.kafka.common.security.plain.PlainLoginModule required user_{user}="{password}";
"""


def documented_acls(who):
    """The rows of the manual's table, as (resource, pattern, name, operations)."""
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    rows = re.findall(rf"^\| {re.escape(who)} \| (\w+) \| (prefixed|literal) \| `(.+?)` \| (.+?) \|$", manual, re.M)
    assert rows, f"docs/deployment.md lists no ACL for {who}"
    return [(*row[:3], row[3].split(", ")) for row in rows]


class SecureKafka(LocalKafka):
    port_names = (*LocalKafka.port_names, "login", "mutual")

    def __init__(self, data_dir):
        super().__init__(data_dir)
        self.password = secrets.token_hex(12)
        self.format_options = ("--add-scram", f"SCRAM-SHA-512=[name={USER},password={self.password}]")
        self.authority = Authority(self.data_dir)
        (self.data_dir / "broker.pem").write_text("".join(it.read_text() for it in self.authority.issue("broker")))

    def properties(self, logs):
        own = PROPERTIES.format(host=LOOPBACK, user=USER, password=self.password, **self._ports)
        return super().properties(logs) + own

    def by_password(self):
        """Fields of `KafkaSettings`."""
        address = f"{LOOPBACK}:{self._ports['login']}"
        return {
            "bootstrap_servers": address,
            "ca_file": self.authority.file,
            "username": USER,
            "password": self.password,
        }

    def by_certificate(self):
        certificate, key = self.authority.issue(USER, self.password)
        files = {"ca_file": self.authority.file, "cert_file": certificate, "key_file": key}
        return {"bootstrap_servers": f"{LOOPBACK}:{self._ports['mutual']}", "key_password": self.password, **files}

    def admin(self):
        return AdminClient({"bootstrap.servers": self.bootstrap_servers})

    async def allow_only(self, rows, prefix):
        """Give the user exactly these rights, with `prefix` in place of the default `kafka.topic_prefix`."""
        admin = self.admin()
        everything = AclBindingFilter(
            ResourceType.ANY, None, ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY
        )
        acls = [
            AclBinding(
                RESOURCES[resource],
                name.replace("jobrelay", prefix),
                pattern.upper(),
                f"User:{USER}",
                "*",
                OPERATIONS[operation.upper()],
                AclPermissionType.ALLOW,
            )
            for resource, pattern, name, operations in rows
            for operation in operations
        ]
        admin.delete_acls([everything])[everything].result()
        for creation in admin.create_acls(acls).values():
            creation.result()
        await eventually(lambda: set(admin.describe_acls(everything).result()) == set(acls))
