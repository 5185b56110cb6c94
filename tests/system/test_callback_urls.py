from tests.support.relay import MODEL


async def test_a_callback_url_with_no_valid_host_is_refused_before_anything_is_paid(idle_relay):
    relay, url = idle_relay, "https://app.[env].localhost/hook"
    await relay.start(["api"])
    native = {"provider": "replicate", "model": MODEL, "input": {}, "callback_url": url}
    answers = [await relay.http.post("/v1/jobs", json=native, headers={"Idempotency-Key": "k"})]
    for field in ("webhook", "webhook_completed"):
        answers.append(
            await relay.http.post(f"/replicate/v1/models/{MODEL}/predictions", json={"input": {}, field: url})
        )
    assert all(it.is_client_error and "is not a valid URL" in it.json()["detail"] for it in answers)
    assert await relay.sql("SELECT FROM jobs") == []
