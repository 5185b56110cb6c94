"""The console in Chromium."""

import base64
import io
import wave
from pathlib import Path

import pytest
from aiohttp import web
from playwright.async_api import expect

from jobrelay.console.login import login_url
from jobrelay.ledger.keys import find_key
from jobrelay.operations.setup import open_database
from jobrelay.service.logins import Logins
from tests.support.browser import find_chromium, open_browser
from tests.support.console import twins_in_review
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL

MARKUP = "</pre>'><img src=x onerror=alert(1)><script>alert(2)</script>"
VIDEO = Path(__file__).with_name("clip.webm").read_bytes()


@pytest.fixture(scope="module")
def chromium():
    return find_chromium()


def silence():
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000))
    return buffer.getvalue()


async def hostile_job(relay):
    """Markup in its prompt, key and metadata, and in the name and the bytes of one of its files."""

    async def serve(request):
        headers = {"content-disposition": f'inline; filename="{MARKUP}"', "content-type": "text/plain"}
        return web.Response(body=MARKUP.encode(), headers=headers)

    async with Endpoint(serve) as host:
        media = {"video/webm": VIDEO, "audio/wav": silence()}
        output = [f"data:{kind};base64,{base64.b64encode(data).decode()}" for kind, data in media.items()]
        script = {"output": {"media": output, MARKUP: f"{host.url}/%3Cimg%20src=x%20onerror=alert(3)%3E.txt"}}
        job_input = {"prompt": MARKUP, "sim": script}
        return await relay.ended(
            await relay.client.submit("replicate", MODEL, job_input, key=MARKUP, metadata={"file": MARKUP})
        )


async def test_an_operator_walks_the_console_and_resolves_a_review(chromium, relay):
    hostile, picture, failed = await hostile_job(relay), await relay.run(), await relay.run({"status": "failed"})
    review, _ = await twins_in_review(relay, relay.client, MODEL, {"prompt": MARKUP})
    troubles, questions = [], []

    async def answer(dialog):
        questions.append(dialog.message)
        await dialog.dismiss()

    async with open_browser(chromium) as browser:
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.on("dialog", answer)
        page.on("pageerror", lambda error: troubles.append(error.message))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda it: it.url.startswith((relay.url, "data:")) or troubles.append(it.url))
        main = page.locator("main")

        async def search(text):
            await page.keyboard.press("/")
            await page.keyboard.insert_text(text)
            async with page.expect_navigation():
                await page.keyboard.press("Enter")

        await page.goto(f"{relay.url}/console")
        await page.get_by_label("API key").fill(relay.api_key)
        await page.get_by_role("button", name="Log in").click()
        await expect(page.locator(".chart rect.failed")).to_be_visible()
        await expect(page.get_by_role("row", name="replicate")).to_contain_text("2 creating")

        # The list refreshes by itself, but not under a selection.
        await page.get_by_role("link", name="Jobs", exact=True).click()
        await expect(main).to_contain_text(MARKUP)
        choice = page.get_by_label(f"Select {failed.job_id}")
        await choice.check()
        newer = await relay.submit({"hold": True})
        await expect(page.locator("#live")).to_have_text("Holding still")
        await expect(page.get_by_role("button", name="Retry 1 selected")).to_be_enabled()
        await expect(main).not_to_contain_text(newer.job_id)
        await choice.uncheck()
        await expect(main).to_contain_text(newer.job_id)
        await choice.check()
        await page.get_by_role("button", name="Retry 1 selected").click()
        await expect(page.locator("h1")).to_have_text("Retry 1 job?")

        await page.wait_for_load_state()
        await search(picture.provider_job_id)
        await expect(page.locator(".preview img")).to_have_js_property("naturalWidth", 64)
        await expect(page.locator(".heard .won")).to_have_count(1)
        await page.get_by_role("button", name="Erase").click()

        await search(MARKUP)
        await expect(page.locator("h1")).to_have_text(hostile.job_id)
        await expect(page.locator("video")).to_have_js_property("videoWidth", 32)
        await expect(page.locator("audio")).to_have_js_property("duration", 1)
        await expect(page.locator(".file")).to_have_count(3)
        await expect(page.locator(".heard .won")).to_have_count(1)
        await expect(page.locator("#facts pre")).to_contain_text([MARKUP] * 3)
        await expect(page.locator("main img, main script")).to_have_count(0)

        await page.get_by_role("link", name="Reviews").click()
        await page.locator(f"a[href$='{review.review_id}']").click()
        await expect(page.locator("pre")).to_contain_text(MARKUP)
        await page.wait_for_load_state()  # Until then, the style sheets may be missing.
        left, right = [await card.bounding_box() for card in await page.locator(".candidate").all()]
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
        chosen = review.candidates[1].provider_job_id
        await page.get_by_label("Reason").fill(MARKUP)
        await page.keyboard.press("Enter")  # This must not bind the first candidate.
        await page.locator(".candidate", has_text=chosen).get_by_role("button", name="Bind").click()
        await expect(page.get_by_role("status")).to_contain_text("You resolved the review")
        assert (await relay.ended(review)).provider_job_id == chosen
        assert MARKUP in [it.resolution.reason for it in await relay.reviews(resolved=True)]

        # By a link this time, and on a phone.
        await page.get_by_role("button", name="Log out").click()
        await expect(page.get_by_label("API key")).to_be_visible()
        async with open_database(relay.settings) as database:
            link = Logins(relay.settings, database).link((await find_key(database, relay.api_key)).key_id)
        await page.set_viewport_size({"width": 375, "height": 700})
        await page.goto(login_url(relay.url, link))
        lists = ("", "/jobs", "/reviews", "/dead-letters", "/unmatched")
        for path in (*lists, f"/reviews/{review.review_id}", f"/jobs/{hostile.job_id}"):
            await page.goto(f"{relay.url}/console{path}")
            await expect(page.get_by_role("button", name="Log out")).to_be_visible()
            await expect(page.locator("html")).to_have_js_property("scrollWidth", 375)

    assert troubles == [] and questions == ["Erase every try of this job, for good?"]
    assert (await relay.client.get(picture.job_id)).erased_at is None
