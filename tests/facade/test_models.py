"""Tenants that train on one Replicate account."""

import asyncio

import pytest
import replicate
from pydantic import ValidationError
from replicate.exceptions import ReplicateError

from jobrelay.api.facade import models
from jobrelay.settings.facade import FacadeSettings
from tests.support.facade import ROOT, VERSION, when
from tests.support.relay import MODEL

HERS = "studio/alice-cat"
NEW = {"owner": "studio", "name": "alice-cat", "visibility": "private", "hardware": "gpu-t4"}


@pytest.fixture
async def relay(idle_relay):
    idle_relay.configure({f"facade.model_prefixes.{it}": f"studio/{it}-" for it in ("alice", "bob")})
    await idle_relay.start()
    return idle_relay


async def test_a_trainer_needs_no_token_of_replicates(relay):
    key = await relay.new_key("alice")
    client, http = replicate.Client(key, base_url=f"{relay.url}/replicate"), relay.http_with(key)

    def train():
        fields = NEW | {"owner": client.accounts.current().username, "hardware": client.hardware.list()[-1].sku}
        assert client.models.create(**fields).id == HERS
        with pytest.raises(ReplicateError, match="A model with that name and owner already exists"):
            client.models.create(**fields)
        return [client.trainings.create(f"{MODEL}:{VERSION}", {"steps": it}, destination=HERS) for it in range(3)]

    trainings = [await when(http, {"urls": it.urls}) for it in await asyncio.to_thread(train)]
    first = await asyncio.to_thread(lambda: client.models.get(HERS).versions.list())
    assert first.next.startswith(relay.url)
    versions = [it.id for it in first] + [it["id"] for it in (await http.get(first.next)).json()["results"]]
    assert sorted(f"{HERS}:{it}" for it in versions) == sorted(it["output"]["version"] for it in trainings)

    def run_and_delete():
        assert client.run(f"{HERS}:{versions[0]}", {"prompt": "a cat"})
        for version in versions:
            client.models.get(HERS).versions.delete(version)
        assert client.models.delete(HERS)

    await asyncio.to_thread(run_and_delete)
    assert relay.sim.own_models.names == set()


async def test_no_other_key_reaches_a_tenants_models(relay):
    keys = [await relay.new_key(*it) for it in (["alice"], ["bob"], ["alice", "subscriber"])]
    alice, bob, reader = map(relay.http_with, keys)
    assert (await alice.post(f"{ROOT}/models", json=NEW)).status_code == 201
    training = f"/models/{MODEL}/versions/{VERSION}/trainings"
    managing = [
        (method, route.path.removeprefix(ROOT).format(version=VERSION, **NEW), NEW)
        for route in models.router.routes
        for method in route.methods
        if "hardware" not in route.path
    ]
    using = [
        ("GET", f"/models/{HERS}", None),
        ("GET", f"/models/{HERS.upper()}/versions/{VERSION}", None),
        ("POST", f"/models/{HERS}/predictions", {"input": {}}),
        ("POST", "/predictions", {"input": {}, "version": f"{HERS}:{VERSION}"}),
        ("POST", training, {"input": {}, "destination": HERS}),
    ]
    native = {"provider": "replicate", "model": f"trainings/{MODEL}:{VERSION}?destination={HERS}", "input": {}}
    for http in (bob, relay.http):
        for method, path, body in managing + using:
            assert (await http.request(method, ROOT + path, json=body)).status_code == 403, (method, path)
        assert (await http.post("/v1/jobs", json=native, headers={"Idempotency-Key": "k"})).status_code == 403
    for http, method, path, body, status, cause in [
        (reader, "DELETE", f"/models/{HERS}", None, 403, "only reads"),
        (relay.http, "GET", "/hardware", None, 403, "facade.model_prefixes"),
        (alice, "DELETE", "/models/studio/of-the-operator", None, 403, "studio/alice-"),
        (alice, "POST", "/models", NEW | {"name": "alice-x/../bob-x"}, 422, "name"),
        (alice, "POST", "/models", NEW | {"hardware": "abacus"}, 422, "gpu-t4"),
    ]:
        answer = await http.request(method, ROOT + path, json=body)
        assert answer.status_code == status and cause in answer.json()["detail"], answer.text
    assert (await bob.get(f"{ROOT}/models/{MODEL}/versions")).status_code == 200
    assert relay.sim.own_models.names == {HERS} and not relay.sim.bills

    relay.sim.api_key = "another"
    assert (await alice.get(f"{ROOT}/hardware")).status_code == 503  # A 401 would blame her key.


@pytest.mark.parametrize("prefixes", [{"a": "studio/a", "b": "studio/ab-"}, {"a": "o/", "b": "o/"}, {"a": "studio"}])
def test_prefixes_that_overlap_or_name_no_owner_are_refused(prefixes):
    with pytest.raises(ValidationError, match=r"overlap|owner/"):
        FacadeSettings(model_prefixes=prefixes)
