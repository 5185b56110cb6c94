"""A real S3 server for tests, as a child process: MinIO, or SeaweedFS where that is installed instead."""

import io
import os
import shutil
import subprocess
import sysconfig

import urllib3
from minio import Minio
from minio.error import MinioException

from jobrelay.local.fetch import fetch_conda
from jobrelay.local.files import remembered_secret
from jobrelay.local.ports import LOOPBACK
from jobrelay.local.server import LocalServer

SEAWEED_PORTS = (
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
    "s3.port.grpc",
)


def installed(name):
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


class LocalS3(LocalServer):
    name = "S3"
    port_names = ("client", *SEAWEED_PORTS)
    access_key = "jobrelay-test-access"

    @property
    def endpoint(self):
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def secret_key(self):
        return remembered_secret(self.data_dir / "secret")

    def settings(self, bucket):
        """The fields of `StorageSettings`. `bucket` may go on with a prefix."""
        return {
            "url": f"s3://{bucket}",
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key": self.access_key,
            "secret_key": self.secret_key,
        }

    def client(self):
        """For looking into the server from outside."""
        pool = urllib3.PoolManager(timeout=10, retries=False)
        return Minio(f"{LOOPBACK}:{self.port}", self.access_key, self.secret_key, secure=False, http_client=pool)

    def _spawn(self):
        (self.data_dir / "data").mkdir(exist_ok=True)
        minio, weed = installed("minio"), installed("weed")
        if weed and not minio:
            self._spawn_seaweed(weed)
        else:
            self._spawn_minio(minio or fetch_conda("minio-server", self._report) / "bin/minio")

    def _spawn_minio(self, minio):
        self._child.spawn(
            [minio, "server", "--quiet", "--address", f"{LOOPBACK}:{self.port}", "data"],
            env={
                "HOME": str(self.data_dir),
                "MINIO_ROOT_USER": self.access_key,
                "MINIO_ROOT_PASSWORD": self.secret_key,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
        )

    def _spawn_seaweed(self, weed):
        usage = subprocess.run([weed, "server", "-h"], capture_output=True, text=True).stderr
        options = {
            "dir": "data",
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 2000,  # each bucket takes several
            "volume.preStopSeconds": 0,
            "s3.port": self.port,
            **{name: self._ports[name] for name in SEAWEED_PORTS},
            # Catalogs on fixed ports, which not every version has.
            **{name: 0 for name in ("s3.port.iceberg", "s3.port.lance") if name in usage},
        }
        self._child.spawn(
            [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())],
            env={
                "HOME": str(self.data_dir),
                "AWS_ACCESS_KEY_ID": self.access_key,
                "AWS_SECRET_ACCESS_KEY": self.secret_key,
            },
        )

    def _serves(self):
        # Both servers call themselves healthy before they can write.
        client = self.client()
        try:
            if not client.bucket_exists("probe"):
                client.make_bucket("probe")
            client.put_object("probe", "probe", io.BytesIO(bytes(4096)), 4096)
        except (MinioException, urllib3.exceptions.HTTPError):
            return False
        return True
