"""Kubernetes's real control plane on loopback, with no node. A stand-in for the kubelet runs the pods' commands."""

import asyncio
import json
import secrets
import ssl
from base64 import b64decode
from contextlib import suppress

import httpx

from jobrelay.local.fetch import fetch_conda
from jobrelay.local.ports import LOOPBACK, free_port, is_listening
from jobrelay.local.server import LocalServer
from tests.support.certificates import Authority
from tests.support.forks import Fork
from tests.support.nodes import JOBRELAY, clean_environment

NAMESPACE = "jobs"
CORE = f"/api/v1/namespaces/{NAMESPACE}"


class Etcd(LocalServer):
    name = "etcd"
    port_names = ("client", "peer")

    def _spawn(self):
        client, peer = (f"http://{LOOPBACK}:{self._ports[name]}" for name in self.port_names)
        options = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"]
        options += [f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
        self._child.spawn([fetch_conda("etcd") / "bin/etcd", *options], {"ETCD_UNSUPPORTED_ARCH": "arm64"})

    def _serves(self):
        return is_listening(self.port)


class ApiServer(LocalServer):
    name = "kube-apiserver"

    def __init__(self, data_dir, etcd):
        super().__init__(data_dir)
        self._etcd, self._authority, self._token = etcd, Authority(self.data_dir), secrets.token_hex()
        self.kubeconfig = self.data_dir / "kubeconfig"

    def client_options(self):
        trust = ssl.create_default_context(cafile=self._authority.file)
        headers = {"Authorization": f"Bearer {self._token}"}
        return {"base_url": f"https://{LOOPBACK}:{self.port}", "verify": trust, "headers": headers, "timeout": 60}

    def _spawn(self):
        certificate, key = self._authority.issue("server")
        (self.data_dir / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{LOOPBACK}:{self.port}", "certificate-authority": str(self._authority.file)}
        parts = {"cluster": cluster, "user": {"token": self._token}}
        parts["context"] = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        self.kubeconfig.write_text(json.dumps(config | {"current-context": "test"}))
        options = {
            "etcd-servers": f"http://{LOOPBACK}:{self._etcd.port}",
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": "tokens.csv",
            "service-account-issuer": "tests",
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        self._child.spawn([_program(self.name), *(f"--{name}={value}" for name, value in options.items())])

    def _serves(self):
        with suppress(httpx.TransportError), httpx.Client(**self.client_options()) as client:
            return client.get("/readyz").is_success


class Controllers(LocalServer):
    name = "kube-controller-manager"

    def __init__(self, data_dir, api):
        super().__init__(data_dir)
        self._api = api

    def _spawn(self):
        controllers = "--controllers=deployment,replicaset,job,disruption,serviceaccount"
        alone = ["--secure-port=0", "--leader-elect=false"]
        self._child.spawn([_program(self.name), f"--kubeconfig={self._api.kubeconfig}", controllers, *alone])

    def _serves(self):
        return True  # Nothing waits for it but the objects that it makes.


def _program(name):
    return fetch_conda("kubernetes-server") / "bin" / name


class Kubelet:
    """Gives each pod its variables, files and probes. A pod gets a free loopback port, and a folder for its mount."""

    def __init__(self, api, folder):
        self._api, self._folder = api, folder
        self.ports, self._children = {}, {}
        self.pause = asyncio.Lock()

    async def get(self, path, **query):
        return (await self._api.get(path, params=query)).raise_for_status().json()

    async def pods(self, labels=None):
        selector = ",".join(f"{name}={value}" for name, value in (labels or {}).items())
        return (await self.get(f"{CORE}/pods", labelSelector=selector))["items"]

    def logs(self):
        return "\n".join(f"{it.parent.name}: {it.read_text()}" for it in self._folder.glob("*/log"))

    async def run(self):
        try:
            while True:
                async with self.pause:
                    pods = {pod["metadata"]["name"]: pod for pod in await self.pods()}
                    for name, pod in pods.items():
                        if pod["status"]["phase"] in ("Pending", "Running"):
                            await self._tend(name, pod)
                    for name in self._children.keys() - pods.keys():
                        self._children[name].terminate()
                await asyncio.sleep(0.5)
        finally:
            for child in self._children.values():
                child.kill()
                child.wait()

    async def _tend(self, name, pod):
        (container,) = pod["spec"]["containers"]
        volume = next(it for it in pod["spec"]["volumes"] if "projected" in it)
        (mount,) = [it for it in container["volumeMounts"] if it["name"] == volume["name"]]
        assert "subPath" not in mount
        await self._project(volume["projected"]["sources"], files := self._folder / name / "files")
        if name not in self._children:
            variables = {it["name"]: it["value"].replace(mount["mountPath"], str(files)) for it in container["env"]}
            for source in container.get("envFrom", ()):
                variables = await self._read("secret", source["secretRef"]["name"]) | variables
            self.ports[name] = free_port()
            variables |= {"JOBRELAY_SERVER__PORT": str(self.ports[name])}
            options = {"stdout": files.parent / "log", "stderr": files.parent / "log", "cwd": files.parent}
            command = [*JOBRELAY, *container["args"]]
            self._children[name] = await asyncio.to_thread(
                Fork, command, env=clean_environment() | variables, **options
            )
        code = self._children[name].poll()
        is_ready = code is None and "readinessProbe" in container and await self._passes(name, container)
        phase = {None: "Running", 0: "Succeeded"}.get(code, "Failed")
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        merge = {"Content-Type": "application/merge-patch+json"}
        reply = await self._api.patch(f"{CORE}/pods/{name}/status", json={"status": status}, headers=merge)
        assert reply.status_code in (200, 404), reply.text

    async def _passes(self, name, container):
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
        assert {it["port"] for it in probes} == {it["name"] for it in container["ports"]}
        async with httpx.AsyncClient(base_url=f"http://{LOOPBACK}:{self.ports[name]}", verify=False) as http:
            with suppress(httpx.TransportError):
                return all([(await http.get(it["path"])).is_success for it in probes])
        return False

    async def _read(self, kind, name):
        data = (await self.get(f"{CORE}/{kind.lower()}s/{name}"))["data"]
        return {key: b64decode(value).decode() if kind == "secret" else value for key, value in data.items()}

    async def _project(self, sources, folder):
        """Each file is a link through `..data`, which is itself a link, and is replaced in one step."""
        texts = {}
        for source in sources:
            ((kind, reference),) = source.items()
            texts |= await self._read(kind, reference["name"])
        if texts != {it.name: it.read_text() for it in folder.glob("..data/*")}:
            (version := folder / f"..{secrets.token_hex(4)}").mkdir(parents=True)
            for name, text in texts.items():
                (version / name).write_text(text)
                with suppress(FileExistsError):
                    (folder / name).symlink_to(f"..data/{name}")
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")
