"""The Helm chart: what it renders, and an install on a real API server whose pods' commands run here."""

import asyncio
import json
import os
import subprocess
import tomllib
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from jobrelay.client import ApiError
from jobrelay.local.fetch import fetch_conda
from jobrelay.server.roles import ROLES
from jobrelay.settings.changes import RELOADED
from jobrelay.sim.replicate import ReplicateSim
from tests.support.kubernetes import CORE, NAMESPACE, ApiServer, Controllers, Etcd, Kubelet
from tests.support.metrics import ALERTS, DEPLOY
from tests.support.tls_proxy import TlsProxy
from tests.support.waiting import eventually

CHART = DEPLOY / "helm"
EVERYTHING = {
    "ingress": {"host": "jobs.example.com", "className": "nginx", "tlsSecret": "jobs-tls"},
    "monitoring": {"podMonitor": True, "alerts": True, "token": {"name": "jobrelay", "key": "metrics-token"}},
}


@pytest.fixture
def helm(tmp_path):
    program = fetch_conda("kubernetes-helm") / "bin/helm"

    def run(*arguments, expect=0, **values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        command = [program, *arguments, CHART, "--values", tmp_path / "values.json"]
        variables = {"HOME": str(tmp_path), "KUBECONFIG": os.devnull}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stderr if expect else done.stdout

    return run


def rendered(helm, kind, **values):
    return [it for it in yaml.safe_load_all(helm("template", "jobrelay", **values)) if it["kind"] == kind]


def test_the_chart_lints_and_has_the_products_version_roles_and_alerts(helm):
    helm("lint", "--strict")
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
    containers = [it["spec"]["template"]["spec"]["containers"][0] for it in rendered(helm, "Deployment")]
    assert {it["image"] for it in containers} == {f"jobrelay:{version}"}
    assert sorted(role for it in containers for role in it["args"][2].split(",")) == sorted(ROLES)
    (rules,) = rendered(helm, "PrometheusRule", **EVERYTHING)
    assert rules["spec"] == yaml.safe_load(ALERTS.read_text())


def test_only_a_setting_that_needs_a_restart_replaces_the_pods(helm):
    def pods(text):
        return [it["spec"]["template"] for it in rendered(helm, "Deployment", settings=text)]

    reloaded = "".join(f'{name} = "changed"\n' for name in RELOADED if "_key" not in name)
    assert pods(reloaded) == pods("") != pods("[timing]\nlease_seconds = 5")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"groups": {"receiver": None}}, "No group runs these roles: receiver."),
        ({"groups": {"api": {"roles": ["api", "web"]}}}, "groups.api: there is no role web."),
        ({"groups": {"api": {"replica": 3}}}, "replica"),
        ({"settings": "log_level = debug"}, "settings is not valid TOML"),
    ],
)
def test_values_that_cannot_work_are_named(helm, values, said):
    assert said in helm("template", "jobrelay", expect=1, **values)


@pytest.fixture
def api_server(tmp_path):
    etcd = Etcd(tmp_path / "etcd")
    api = ApiServer(tmp_path / "api", etcd)
    with ExitStack() as servers:
        for server in (etcd, api, Controllers(tmp_path / "controllers", api)):
            server.start()
            servers.callback(server.kill)
        yield api


@pytest.fixture
async def kubernetes(api_server, tmp_path):
    """A namespace that admits only restricted pods. The Prometheus Operator's kinds exist there, with no schema."""
    async with httpx.AsyncClient(**api_server.client_options()) as api:
        namespace = {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        (await api.post("/api/v1/namespaces", json={"metadata": namespace})).raise_for_status()
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for kind in ("PodMonitor", "PrometheusRule"):
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names}
            spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": anything}]
            definition = {"metadata": {"name": f"{names['plural']}.{spec['group']}"}, "spec": spec}
            reply = await api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition)
            reply.raise_for_status()

        async def both_are_served():
            return (await api.get("/apis/monitoring.coreos.com/v1")).text.count('"singularName"') == 2

        await eventually(both_are_served)
        kubelet = Kubelet(api, tmp_path / "pods")
        running = asyncio.create_task(kubelet.run())
        yield api, kubelet
        print(kubelet.logs())
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running


def account(name, sim):
    return f"""
        [providers.{name}]
        kind = "replicate"
        base_url = "{sim.base_url}"
        asset_hosts = ["127.0.0.1"]
        api_key_file = "{name}-token"
    """


@pytest.mark.long
@pytest.mark.timeout(1200)
async def test_an_install_runs_a_job_takes_new_settings_and_keeps_its_budgets(helm, api_server, kubernetes, idle_relay):
    (api, kubelet), relay = kubernetes, idle_relay
    database = await asyncio.to_thread(relay.cluster.create_database, f"{relay.name}_chart")
    relay.configure({"database.url": database, "kafka.topic_prefix": f"{relay.name}.chart"})

    async def install(settings, expect=0):
        command = [
            "upgrade",
            "--install",
            "--wait",
            "--timeout=3m",
            f"--kubeconfig={api_server.kubeconfig}",
            "jobrelay",
        ]
        values = {
            "pod": {"fileSecrets": ["tokens"]},
            "groups": {"receiver": {"replicas": 1}, "worker": {"replicas": 1}},
        }
        return await asyncio.to_thread(helm, *command, expect=expect, settings=settings, **values, **EVERYTHING)

    async def behind(service):
        selector = (await kubelet.get(f"{CORE}/services/jobrelay-{service}"))["spec"]["selector"]
        return [pod["metadata"]["name"] for pod in await kubelet.pods(selector)]

    async with TlsProxy(0) as front, TlsProxy(0) as webhooks, ReplicateSim(run_seconds=0.02) as second:
        variables = {name: relay.variables[name] for name in ("JOBRELAY_SECRET_KEY", "JOBRELAY_DATABASE__URL")}
        tokens = {"replicate-token": relay.sim.api_key, "second-token": second.api_key}
        for name, data in {"jobrelay": variables, "tokens": tokens}.items():
            (
                await api.post(f"{CORE}/secrets", json={"metadata": {"name": name}, "stringData": data})
            ).raise_for_status()
        settings = f"""
            public_url = "{webhooks.url}"
            server.url = "{front.url}"
            storage.url = "{relay.settings.storage.url}"
            kafka.bootstrap_servers = "{relay.cluster.kafka.bootstrap_servers}"
            kafka.topic_prefix = "{relay.name}.chart"
            timing.poll_first_with_webhooks_seconds = 90
        """ + account("replicate", relay.sim)
        await install(settings)

        apis, (receiver,) = await behind("api"), await behind("receiver")
        front.target_port, webhooks.target_port = kubelet.ports[apis[0]], kubelet.ports[receiver]
        relay.client = relay.client_with(await relay.new_key("default"), front.url)
        (job,) = await relay.assert_promises([await relay.submit()])
        assert job.state == "completed" and "webhook" in dict(await relay.states(job)).values()

        # The migration refuses bad settings before any pod sees them.
        assert "pre-upgrade hooks failed" in await install(settings + "no_such_setting = 1", expect=1)
        assert (await kubelet.get(f"{CORE}/configmaps/jobrelay"))["data"] == {"jobrelay.toml": settings}

        await install(settings + account("second", second))

        async def accepted():
            with suppress(ApiError):
                return await relay.submit(provider="second")

        assert (await relay.ended(await eventually(accepted, 60), 180)).state == "completed"
        assert (await behind("api"), await behind("receiver")) == (apis, [receiver])

    async def one_may_go():
        budget = await kubelet.get(f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets/jobrelay-api")
        return budget["status"]["disruptionsAllowed"] == 1

    async with kubelet.pause:
        await eventually(one_may_go)
        evictions = [{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}} for name in apis]
        replies = [await api.post(f"{CORE}/pods/{it['metadata']['name']}/eviction", json=it) for it in evictions]
    assert [it.status_code for it in replies] == [201, 429]
