"""Headers, tokens and hosts: any text gets an answer, and what we write we can read."""

import base64
import ipaddress
import time
from datetime import UTC, datetime
from email.utils import formatdate

import httpx
import orjson
import pytest
from fastapi import Request
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from standardwebhooks import Webhook

from jobrelay.adapters import standard_webhooks
from jobrelay.api.assets import requested_span
from jobrelay.api.http import WAIT_SECONDS_MAX, wait_seconds_of
from jobrelay.client.protocol import Retries
from jobrelay.net.hosts import HostRules, is_public
from jobrelay.net.http import retry_after_seconds
from jobrelay.net.links import LinkSigner, read_token, without_links
from jobrelay.net.tokens import WebhookTokens, scrub, scrub_text, token_in
from jobrelay.schemas import signing
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow


def pieced(*pieces):
    """Near misses, which random text never finds."""
    return st.lists(st.sampled_from(pieces) | st.text(st.characters(max_codepoint=255), max_size=3)).map("".join)


def request_with(*headers):
    return Request({"type": "http", "headers": [(name.encode(), value.encode("latin-1")) for name, value in headers]})


def changed_once(data, text):
    place = data.draw(st.integers(0, len(text) - 1))
    return text[:place] + data.draw(st.text(max_size=1).filter(lambda new: new != text[place])) + text[place + 1 :]


ULIDS = st.text("0123456789ABCDEFGHJKMNPQRSTVWXYZ", min_size=26, max_size=26)
ASSETS = st.builds(
    lambda ulid, content_type: AssetRow(
        asset_id=f"ast_{ulid}",
        job_id=None,
        tenant="default",
        position=None,
        key="key",
        content_type=content_type,
        size=0,
        sha256="",
    ),
    ULIDS,
    st.sampled_from(["image/png", "image/webp", "made/up"]),
)
LABELS = st.text("abc-", min_size=1, max_size=3)
HOSTS = st.lists(LABELS, min_size=1, max_size=3).map(".".join)


@given(st.binary(min_size=1), st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1), st.text())
def test_the_reference_librarys_signature_passes_for_its_own_body_and_key_alone(key, message_id, body):
    secret, now = f"whsec_{base64.b64encode(key).decode()}", int(time.time())
    signature = Webhook(secret).sign(message_id, datetime.fromtimestamp(now, UTC), body)
    given_headers = {"webhook-id": message_id, "webhook-timestamp": str(now), "webhook-signature": signature}
    headers = {name.encode(): value.encode() for name, value in given_headers.items()}
    standard_webhooks.check_headers(headers, now, 300)
    assert signing.is_signed([signing.signing_key(secret)], headers, body.encode())
    assert not signing.is_signed([key], headers, body.encode() + b" ")
    assert not signing.is_signed([key + b"x"], headers, body.encode())


@given(st.integers(-400, 400) | st.sampled_from([-301, -300, 300, 301]))
def test_a_timestamp_passes_exactly_within_the_age_limit(age):
    headers = {b"webhook-id": b"a", b"webhook-timestamp": b"%d" % (10**9 - age), b"webhook-signature": b"v1,a"}
    if abs(age) <= 300:
        assert standard_webhooks.check_headers(headers, 10**9, 300) is None
    else:
        with pytest.raises(Refusal, match="signature_age_seconds_max"):
            standard_webhooks.check_headers(headers, 10**9, 300)


@given(pieced("1", "0", ".", "e", "-", "nan", "inf", "²", "Wed, ", "21 Oct ", "2095 ", "07:28:00 ", "GMT", "+9999"))
def test_any_retry_after_is_a_wait_or_nothing(value):
    wait = retry_after_seconds({"retry-after": value})
    assert wait is None or wait >= 0


@given(st.integers(0, 10**6))
def test_retry_after_reads_the_same_as_seconds_and_as_a_date(seconds):
    assert retry_after_seconds({"retry-after": f" {seconds} "}) == seconds
    date = formatdate(time.time() + seconds, usegmt=True)
    assert retry_after_seconds({"retry-after": date}) == pytest.approx(seconds, abs=30)


@given(pieced("1", "9" * 400, "9" * 5000, "٣", "²", "-", "."))
def test_the_client_never_waits_past_its_retry_time_whatever_a_proxy_asks(value):
    wait = Retries(60).after_response(httpx.Response(503, headers=[(b"retry-after", value.encode())]))
    assert wait is None or 0 <= wait <= 60


@given(pieced("wait", "WAIT", "=", '"', ",", ";", " ", "5", "9" * 5000, "-", "respond-async"))
def test_any_prefer_header_is_a_bounded_wait(value):
    assert 0 <= wait_seconds_of(request_with(("prefer", value))) <= WAIT_SECONDS_MAX


@given(
    st.integers(0, 400) | st.integers(0, 10**30),
    st.sampled_from(["wait={}", 'Wait = "{}"', "respond-async, wait={}; a=b", "nowait=7,wait={} , handling=lenient"]),
    st.sampled_from([(), (("prefer", "respond-async"),)]),
)
def test_prefer_wait_is_found_however_it_is_spelled(seconds, spelling, earlier_line):
    request = request_with(*earlier_line, ("prefer", spelling.format(seconds)))
    assert wait_seconds_of(request) == min(seconds, WAIT_SECONDS_MAX)


@given(pieced("bytes=", "-", ",", " ", "0", "7", "9" * 5000, "²"), st.integers(0, 10))
def test_no_range_reaches_outside_the_file(value, size):
    assert set(requested_span(f"bytes={value}", size) or ()) | set(requested_span(value, size) or ()) <= set(
        range(size)
    )


@given(st.integers(0, 12), st.integers(0, 12) | st.sampled_from([2**63 - 1, 2**64 - 1]), st.integers(1, 10))
def test_a_range_selects_what_a_slice_would(first, more, size):
    whole = list(range(size))
    assert list(requested_span(f"bytes={first}-{first + more}", size)) == whole[first : first + more + 1]
    assert list(requested_span(f"bytes={first}-", size)) == whole[first:]
    assert list(requested_span(f"bytes=-{more}", size)) == whole[max(size - more, 0) :]


@given(ULIDS, st.integers(1, 999_999), st.data())
def test_a_webhook_token_reads_back_is_scrubbed_and_survives_no_change(ulid, attempt, data):
    tokens = WebhookTokens("secret")
    token = tokens.make("replicate", f"job_{ulid}", attempt)
    url = f"https://jobs.test/webhooks/replicate/{token}"
    assert tokens.read("replicate", token_in(url)) == (f"job_{ulid}", attempt)
    assert tokens.read("replicate", changed_once(data, token)) is None
    assert scrub(url.encode()).decode() == scrub_text(url) == f"{url[:-32]}scrubbed"


@given(ASSETS, st.integers(0, 10**11), st.data())
def test_a_link_reads_back_is_scrubbed_and_survives_no_change(asset, expires_at, data):
    signer = LinkSigner("secret")
    path = signer.path(asset, expires_at)

    def opens(token, asset):
        claim = read_token(token)
        return claim is not None and signer.is_genuine(token, replace(asset, asset_id=claim[0]), claim[1])

    token = path.split("/")[3]
    assert read_token(token) == (asset.asset_id, expires_at) and opens(token, asset)
    assert not opens(changed_once(data, token), asset) and not opens(token, replace(asset, link_epoch=1))
    echoed = orjson.dumps({"image": f"https://jobs.test{path}"})
    assert token.encode() not in scrub(echoed)
    for spelling in (echoed, scrub(echoed), echoed.replace(b"/", b"\\/")):
        assert orjson.loads(without_links(spelling)) == {"image": {"$asset": asset.asset_id}}


@given(HOSTS, LABELS)
def test_a_host_pattern_matches_whole_labels_and_only_a_full_name_may_be_private(domain, label):
    exact, wildcard = HostRules([domain]), HostRules([f"*.{domain}"])
    hosts = [domain, f"{label}.{domain}", f"{label}.{label}.{domain}", f"x{domain}", f"{domain}.x", ""]
    assert [host for host in hosts if exact.allows(host)] == hosts[:1]
    assert [host for host in hosts if wildcard.allows(host)] == hosts[1:3]
    assert [host for host in hosts if exact.may_be_private(host) or wildcard.may_be_private(host)] == hosts[:1]


@given(
    st.sampled_from(["10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "100.64.0.0/10", "224.0.0.0/4"]),
    st.integers(0, 2**16 - 1),
)
def test_a_private_address_is_private_in_each_of_its_ipv6_forms(network, offset):
    address = ipaddress.ip_network(network)[offset]
    six_to_four = ipaddress.IPv6Address(b"\x20\x02" + address.packed + bytes(10))
    assert not any(map(is_public, [str(address), f"::ffff:{address}", f"64:ff9b::{address}", str(six_to_four)]))
