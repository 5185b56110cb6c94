import hmac
import time

import orjson
import pytest

from jobrelay.adapters.addresses import Addresses
from jobrelay.adapters.registry import open_adapters
from jobrelay.adapters.resigning import Resigner
from jobrelay.net.sealing import Webhook
from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.names import new_id
from jobrelay.schemas.observation import Adoption
from jobrelay.settings.loading import load_settings

BARE = "https://jobs.example.com/webhooks/replicate"
RECEIVER = {
    "JOBRELAY_PUBLIC_URL": "https://jobs.example.com",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
    "JOBRELAY_STORAGE__URL": "file:///nowhere",
}
WHOLE = RECEIVER | {
    "JOBRELAY_SECRET_KEY": "a key for tests, and for nothing else",
    "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
    "JOBRELAY_PROVIDERS__REPLICATE__API_KEY": "key",
    "JOBRELAY_PROVIDERS__REPLICATE__ADOPT_METADATA": "order,note",
}


def addresses(**variables):
    settings = load_settings(None, WHOLE | variables)
    return Addresses(settings, open_adapters(settings)["replicate"])


@pytest.mark.parametrize(
    ("query", "metadata"),
    [
        ("token=s3cret", None),
        ("order=1&token=s3cret#note=2", {"order": "1"}),
        ("order=1&order=a%26b+c&note=", {"order": "a&b c", "note": ""}),
        ("order=%00%ff%22", {"order": '\0\ufffd"'}),
        (f"order={'x' * 20_000}&note=kept", {"note": "kept"}),
    ],
    ids=range(5),
)
def test_only_the_named_parameters_are_kept(query, metadata):
    adoption = addresses().adoption(f"{BARE}?{query}", None)
    assert (adoption and orjson.loads(adoption.metadata)) == metadata


def test_no_part_of_a_url_can_be_changed():
    ours, url = addresses(), addresses().url("acme", "ada@é", None)
    assert ours.adoption(f"{url}/?model=a/b", None) == Adoption("acme", "ada@é") and ours.leads_here(url)
    token = ours.token_in(url)
    for at, letter in enumerate(token):
        assert ours.owner(token[:at] + ("b" if letter == "a" else "a") + token[at + 1 :]) is None
    assert addresses(JOBRELAY_SECRET_KEY="another key, just as long").owner(token) is None
    assert addresses(JOBRELAY_PROVIDERS__REPLICATE__TENANTS="others").owner(token) is None
    assert [ours.leads_here(it) for it in (f"{BARE}/?a=1", f"{BARE}-eu", BARE.replace("jobs", "staging"))] == [1, 0, 0]


@pytest.mark.parametrize(
    "payload",
    [
        f'{{"webhook": "{BARE}?order=1\\u0026note=a \\"b\\"\\u0026token=s3cret"}}',
        '{"webhook_completed":"https://me:s3cret@app.example.com/s3cret"}',
        '{"input":{"callback":"https:\\/\\/jobs.example.com\\/webhooks\\/replicate\\/?a=\\/s3cret"}}',
        f'{{"logs":"posting to {BARE}/to.acme..s3cret?a=1\\ndone"}}',
        f'{{"webhook":"https://app.example.com/?job={new_id("job")}.1.{"0" * 32}&token=s3cret"}}',
    ],
    ids=range(5),
)
def test_a_url_is_scrubbed_however_it_is_spelled_and_wherever_the_body_is_cut(payload):
    scrub = addresses().scrub
    assert orjson.loads(scrub(payload.encode(), None)).keys() == orjson.loads(payload).keys()
    assert not any(b"s3c" in scrub(payload[:end].encode(), None) for end in range(len(payload) + 1))


def test_outputs_and_a_jobs_own_url_are_left_alone():
    output = '{"webhook":"https://made.example.com/?by=the-model"}'
    own = f"{BARE}/{WebhookTokens('key').make('replicate', new_id('job'), 1)}"
    payload = f'{{"webhook":"{own}","output":{output}}}'.encode()
    assert addresses().scrub(payload, output) == payload


def test_only_a_receiver_does_without_secrets():
    receiver = RECEIVER | {"JOBRELAY_RECEIVER_KEY": "0" * 64, "JOBRELAY_PROVIDERS__RUNWAY__ADOPT_METADATA": "order"}
    assert list(open_adapters(load_settings(None, receiver, only_receives=True))) == ["runway"]
    for variables, only_receives, complaint in [
        (receiver, False, "receiver_key is only for"),
        (RECEIVER, True, "secret_key: missing"),
        (receiver | {"JOBRELAY_RECEIVER_KEY": "short"}, True, "jobrelay keys receiver"),
        (receiver | {"JOBRELAY_PROVIDERS__REPLICATE__ADOPT_INTO": "a"}, True, "webhook_secret is missing"),
        (WHOLE | {"JOBRELAY_PROVIDERS__REPLICATE__ADOPT_MODEL": "no model"}, False, "adopt_model is neither"),
        (WHOLE | {"JOBRELAY_PROVIDERS__REPLICATE__ADOPT_LISTED": "all"}, False, "needs adopt_into"),
    ]:
        with pytest.raises(SettingsError, match=complaint):
            open_adapters(load_settings(None, variables, only_receives=only_receives))


async def test_a_signature_that_settings_describe_is_made_again(tmp_path):
    (tmp_path / "settings.toml").write_text("""
        [providers.runway]
        api_key = "key"
        webhook_secret = "shared"
        [providers.runway.webhook]
        scheme = "hmac"
        header = "X-Signature"
        prefix = "sha256="
        message = "{timestamp}.{body}"
        timestamp_header = "X-Time"
    """)
    settings, began = load_settings(tmp_path / "settings.toml", WHOLE), int(time.time())
    old = Webhook("", {"x-time": "1", "x-signature": "stale", "x-other": "kept"}, b"{id}")
    headers = (await Resigner(settings, open_adapters(settings)["runway"]).for_try(old, 0)).headers
    signature = hmac.digest(b"shared", f"{headers['x-time']}.{{id}}".encode(), "sha256").hex()
    assert int(headers.pop("x-time")) >= began and headers == {"x-signature": f"sha256={signature}", "x-other": "kept"}
