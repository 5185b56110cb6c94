"""Restate: its server, and the workflow on granian. Submits and webhooks go straight to its ingress."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import orjson

from bench import programs
from bench.load import Target
from bench.processes import running
from bench.systems.base import Serving, Setting, System
from jobrelay.local.ports import LOOPBACK, free_port, is_listening

CONFIG = """\
disable-telemetry = true
disable-prometheus = true
log-filter = "warn"
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-address = "{host}:{node}"
# The default, 24, is for many cores.
default-num-partitions = 2
[admin]
bind-address = "{host}:{admin}"
disable-web-ui = true
[ingress]
bind-address = "{host}:{ingress}"
"""
GRANIAN = ("-m", "granian", "--interface", "asgi", "--http", "2", "--no-ws", "--loop", "uvloop", "--workers", "2")
# Each waiting workflow holds a request open, and granian refuses those past its limit.
GRANIAN += ("--backpressure", "16384")


@contextmanager
def serve(setting: Setting) -> Iterator[Serving]:
    python, program, folder = programs.peer_python("restate"), programs.restate_server(), setting.space.folder
    ports = {name: free_port() for name in ("node", "admin", "ingress", "handler")}
    (folder / "restate.toml").write_text(CONFIG.format(host=LOOPBACK, **ports))
    ingress, topic = f"{LOOPBACK}:{ports['ingress']}", setting.rig.topics.create(setting.completions_topic)
    variables = setting.peer_variables(topic, f"http://{ingress}/Job/{{key}}/webhook/send")
    command = [python, *GRANIAN, "--host", LOOPBACK, "--port", ports["handler"], "bench.peers.restate_app:app"]
    with (
        running("Restate's server", [program, "--no-logo", "--config-file", "restate.toml"], folder) as server,
        running("Restate's handlers", command, folder, variables) as handlers,
    ):
        handlers.wait_for(lambda: is_listening(ports["handler"]), "listen")
        server.wait_for(lambda: is_listening(ports["admin"]) and is_listening(ports["ingress"]), "listen")
        handlers.wait_for(lambda: _register(ports["admin"], ports["handler"]), "register")
        yield Serving(
            Target([ingress], [ingress], "/Job/{key}/run/send"), {it.name: it.pid for it in (server, handlers)}
        )


def _register(admin_port: int, handler_port: int) -> bool:
    with closing(HTTPConnection(LOOPBACK, admin_port, timeout=60)) as admin:
        body = orjson.dumps({"uri": f"http://{LOOPBACK}:{handler_port}"})
        admin.request("POST", "/deployments", body, {"Content-Type": "application/json"})
        return admin.getresponse().status < 300


RESTATE = System("Restate", 250, serve)
