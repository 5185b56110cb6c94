"""The file cloud keeps to its own OpenAPI document, and acts on every write that it gets."""

import hashlib
import hmac

import httpx
import pytest
from openapi_core import OpenAPI
from openapi_core.testing import MockRequest, MockResponse
from openapi_core.validation.response.exceptions import InvalidData

from jobrelay.sim.file_cloud import OPENAPI_PATH, FileCloudSim


@pytest.fixture(scope="module")
def document():
    return OpenAPI.from_file_path(str(OPENAPI_PATH))


@pytest.fixture
async def cloud(serve, document):
    """The simulator, and a function that makes a call and checks both halves of it against the document."""
    sim, http = await serve(FileCloudSim(run_seconds=0))

    async def call(method, path, expect=200, **options):
        reply = await http.request(method, path, **options)
        assert reply.status_code == expect, reply.text
        sent = reply.request
        request = MockRequest(
            sim.url,
            method.lower(),
            sent.url.path,
            args=dict(sent.url.params),
            headers={"Authorization": sent.headers["Authorization"]},
            data=await sent.aread(),
            content_type=sent.headers.get("Content-Type", ""),
        )
        document.validate_request(request)
        content_type = reply.headers.get("Content-Type", "")
        document.validate_response(request, MockResponse(reply.content, expect, content_type=content_type))
        return reply.json() if "json" in content_type else reply.content

    return sim, http, call


async def test_upload_transform_move_share_and_trash(cloud):
    sim, http, call = cloud
    folder = await call("POST", "/folders", 201, json={"name": "Out", "client_ref": "f"})
    item = await call("POST", "/uploads", 201, files={"file": ("a.txt", b"one")}, data={"client_ref": "u"})
    url = f"/items/{item['id']}"
    second = await call("POST", "/uploads", 201, files={"file": ("a.txt", b"two")}, data={"item_id": item["id"]})
    assert (second["id"], second["version"]) == (item["id"], 2)
    access = [{"principal": "team", "role": "viewer"}]
    await call("PATCH", url, json={"access": access})
    moved = await call("POST", f"{url}/move", json={"parent_id": folder["id"], "client_ref": "m"})
    assert (moved["id"], moved["access"]) == (item["id"], access)
    assert (await call("GET", f"/items/{folder['id']}/children"))["items"] == [moved]

    body = {"item_id": item["id"], "version": 2, "operation": "blur", "client_ref": "t", "sim": {"hold": True}}
    job = await call("POST", "/transformations", 202, json=body)
    await call("POST", f"{url}/shares", 404, json={"version": 3})
    await sim.finish()
    done = await call("GET", f"/transformations/{job['id']}")
    assert await call("POST", f"/transformations/{job['id']}/cancel") == done
    assert (await call("GET", "/transformations", params={"client_ref": "t"}))["transformations"] == [done]
    output = await call("GET", done["output_url"])
    assert done["result"] == {"item_id": item["id"], "version": 3, "sha256": hashlib.sha256(output).hexdigest()}

    share = await call("POST", f"{url}/shares", 201, json={"version": 3})
    assert (await call("GET", f"{url}/shares"))["shares"] == [share]
    assert await call("GET", f"{url}/versions/1/content") == b"one"
    stranger = {"Authorization": "none"}
    assert (await http.get(share["url"], headers=stranger)).content == output
    assert (await http.get(done["output_url"], headers=stranger)).status_code == 401

    await call("DELETE", url, 204, params={"client_ref": "d"})
    assert (await call("GET", url))["trashed"]
    assert (await http.get(share["url"])).status_code == 404
    history = [(change["action"], change["client_ref"]) for change in (await call("GET", f"{url}/history"))["changes"]]
    assert history == [
        *[("uploaded", "u"), ("uploaded", None), ("updated", None), ("moved", "m")],
        *[("transformed", "t"), ("shared", None), ("trashed", "d")],
    ]


async def test_a_write_whose_reply_is_lost_acts_each_time(cloud):
    sim, http, call = cloud
    sim.faults.lost_create_reply = 1
    writes = {
        "/folders": {"json": {"name": "Twice", "client_ref": "r"}},
        "/uploads": {"files": {"file": ("a", b"a")}, "data": {"client_ref": "r"}},
        "/items/sample/shares": {"json": {"version": 1, "client_ref": "r"}},
    }
    for path, options in [*writes.items()] * 2:
        with pytest.raises(httpx.TransportError):
            await http.post(path, **options)
    assert len((await call("GET", "/items/root/children?client_ref=r"))["items"]) == 4
    assert len((await call("GET", "/items/sample/shares?client_ref=r"))["shares"]) == 2
    assert await call("GET", "/items/root/children?client_ref=other") == {"items": []}
    sim.faults.list_delay_seconds = 3600
    assert await call("GET", "/items/sample/history") == {"changes": []}


async def test_bad_writes_and_a_broken_reply(cloud):
    sim, http, call = cloud
    inner = await call("POST", "/folders", 201, json={"name": "Inner"})
    await call("POST", "/items/root/move", 422, json={"parent_id": inner["id"]})
    await call("POST", "/folders", 422, json={"name": "In a file", "parent_id": "sample"})
    assert (await http.post("/uploads", data={"name": "No file"})).status_code == 422
    assert (await http.get("/openapi.json")).content == OPENAPI_PATH.read_bytes()
    sim.faults.broken_replies = True
    with pytest.raises(InvalidData):
        await call("GET", "/items/root")


async def test_ends_and_item_events_are_signed(cloud, receiver, until):
    sim, _, call = cloud
    sim.webhook_url = receiver.url
    await call("POST", "/transformations", 202, json=sim.job_input() | {"save_as": "item"})
    await until(lambda: len(receiver.received) == 2)
    events = {body["type"]: body["data"] for body in receiver.bodies}
    assert events["transformation.succeeded"]["result"]["item_id"] == events["item.transformed"]["item_id"] != "sample"
    for headers, body in receiver.received:
        signed = f"{headers['X-Cloud-Timestamp']}.".encode() + body
        assert headers["X-Cloud-Signature"] == hmac.new(sim.webhook_secret.encode(), signed, "sha256").hexdigest()
