"""A real Kafka that acts like a managed one: logins by token, protected topic settings, dropped idle connections."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from jobrelay.local.fetch import fetch_conda
from jobrelay.local.kafka import JAVA_OPTIONS, LocalKafka
from jobrelay.local.ports import LOOPBACK
from jobrelay.local.programs import JAVA_FETCHED, JAVA_OLDEST, find_java
from tests.support.certificates import Authority
from tests.support.token_server import TokenServer

PLUGINS = Path(__file__).with_name("ManagedService.java")

# Later lines override earlier ones.
PROPERTIES = """\
listeners=PLAINTEXT://{host}:{client},CONTROLLER://{host}:{controller},OAUTH://{host}:{oauth},IAM://{host}:{iam},\\
  BALANCED://{host}:{balanced}
advertised.listeners=PLAINTEXT://{host}:{client},OAUTH://{host}:{oauth},IAM://{host}:{iam},BALANCED://{host}:{balancer}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OAUTH:SASL_SSL,IAM:SASL_SSL,BALANCED:PLAINTEXT
create.topic.policy.class.name=ManagedService
alter.config.policy.class.name=ManagedService
ssl.keystore.type=PEM
ssl.keystore.location=broker.pem
sasl.enabled.mechanisms=OAUTHBEARER
listener.name.oauth.oauthbearer.sasl.jaas.config={module} required;
listener.name.oauth.oauthbearer.sasl.server.callback.handler.class=ManagedService$OAuth
listener.name.iam.oauthbearer.sasl.jaas.config={module} required;
listener.name.iam.oauthbearer.sasl.server.callback.handler.class=ManagedService$Iam
sasl.oauthbearer.jwks.endpoint.url={keys}
sasl.oauthbearer.expected.issuer=tests
sasl.oauthbearer.expected.audience=kafka
sasl.oauthbearer.clock.skew.seconds=0
# With this set, a session ends when its token expires.
connections.max.reauth.ms=3600000
"""


class ManagedKafka(LocalKafka):
    port_names = (*LocalKafka.port_names, "oauth", "iam", "balanced", "balancer")

    def __init__(self, data_dir):
        super().__init__(data_dir)
        self.authority = Authority(self.data_dir)
        (self.data_dir / "broker.pem").write_text("".join(it.read_text() for it in self.authority.issue("broker")))
        self.tokens = TokenServer(self.authority)
        self._keys = self.data_dir / "keys.json"
        self._keys.write_text(self.tokens.public_keys())

    def properties(self, logs):
        module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
        own = PROPERTIES.format(host=LOOPBACK, module=module, keys=self._keys.as_uri(), **self._ports)
        return super().properties(logs) + own

    def java_options(self, jars):
        javac = find_java(self._report).resolve().with_name("javac")
        javac = javac if javac.exists() else fetch_conda(f"openjdk={JAVA_FETCHED}") / "lib/jvm/bin/javac"
        quick = ["-J-XX:TieredStopAtLevel=1", "-proc:none"]
        self._child.run([javac, *quick, f"--release={JAVA_OLDEST}", "-cp", jars / "*", "-d", "plugins", PLUGINS])
        allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self._keys.as_uri()}"
        return [*JAVA_OPTIONS, allowed, "-cp", f"{jars / '*'}{os.pathsep}plugins"]

    def by_oauth(self):
        """Fields of `KafkaSettings`."""
        extensions = "logicalCluster=lkc-1, identityPoolId=pool-1"
        return {"bootstrap_servers": self._address("oauth"), "oauth_extensions": extensions, **self.tokens.login()}

    def by_iam(self):
        login = {"sasl_mechanism": "AWS_MSK_IAM", "aws_region": "eu-west-1", "ca_file": self.authority.file}
        return {"bootstrap_servers": self._address("iam"), **login}

    def _address(self, listener):
        return f"{LOOPBACK}:{self._ports[listener]}"

    @asynccontextmanager
    async def behind_a_balancer(self, idle_seconds):
        """Yield an address whose connections pass nothing more once they were idle this long. Neither end is told."""

        async def relay(reader, writer):
            used_at = time.monotonic()

            async def copy(source, target):
                nonlocal used_at
                with suppress(OSError, RuntimeError):
                    while chunk := await source.read(65536):
                        if time.monotonic() < used_at + idle_seconds:
                            used_at = time.monotonic()
                            target.write(chunk)
                target.close()

            inner_reader, inner_writer = await asyncio.open_connection(LOOPBACK, self._ports["balanced"])
            await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

        server = await asyncio.start_server(relay, LOOPBACK, self._ports["balancer"])
        try:
            yield self._address("balancer")
        finally:
            server.close()
