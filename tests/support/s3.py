"""A real S3 server for tests: MinIO, as a child process."""

import http.client
import shutil
from contextlib import closing

from jobrelay.local.fetch import fetch_conda
from jobrelay.local.files import remembered_secret
from jobrelay.local.ports import LOOPBACK
from jobrelay.local.server import LocalServer


class LocalS3(LocalServer):
    name = "MinIO"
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

    def _spawn(self):
        minio = shutil.which("minio") or fetch_conda("minio-server", self._report) / "bin/minio"
        address = f"{LOOPBACK}:{self.port}"
        self._child.spawn(
            [minio, "server", "--quiet", "--address", address, "--certs-dir", "certs", "data"],
            env={
                "HOME": str(self.data_dir),
                "MINIO_ROOT_USER": self.access_key,
                "MINIO_ROOT_PASSWORD": self.secret_key,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
        )

    def _serves(self):
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=2)) as connection:
            try:
                # Unlike /ready, this waits until writes work.
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
            except OSError:
                return False
