"""Upload, transform and share one version of a document: python file_cloud_chain.py FILE VERSION

All three steps are submitted at once. Each is sent when the one before it is confirmed, and a rerun repeats none.
"""

import sys
from pathlib import Path

from jobrelay.client import Client

path, version = Path(sys.argv[1]), int(sys.argv[2])
source = {"id": path.name, "version": version}

with Client() as client:

    def step(action, job_input, after=None):
        return client.submit("cloud", action, job_input, source=source, action=action, after=after).job_id

    file = client.upload(path, key=f"{path.name}@{version}")
    upload = step("upload", {"file": {"$asset": file.asset_id}, "name": path.name, "parent_id": "root"})
    transform = step(
        "transform",
        {"item_id": {"$after": "$.output.id"}, "version": {"$after": "$.output.version"}, "operation": "thumbnail"},
        after=upload,
    )
    share = step(
        "share",
        {"item_id": {"$after": "$.output.result.item_id"}, "version": {"$after": "$.output.result.version"}},
        after=transform,
    )
    job = client.wait(share)
    if job.state != "completed":
        sys.exit(f"The share is {job.state}: {job.error.message if job.error else 'it was not wanted any more'}")
    print(job.output["url"])
