"""The example application, in Chromium."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
from playwright.async_api import expect

from jobrelay.local.child import is_alive
from jobrelay.local.ports import free_port, is_listening
from jobrelay.sim.png import Png
from tests.support import typescript
from tests.support.browser import find_chromium, open_browser
from tests.support.javascript import with_node
from tests.support.relay import Relay
from tests.support.waiting import eventually

APP = typescript.ROOT / "examples" / "photo-app"
PHOTO = {"name": "me.png", "mimeType": "image/png", "buffer": Png("me", 5000).read()}


def test_its_jobrelay_code_is_under_150_lines():
    """Every line of every file that imports the package counts, and no other file may use a client."""
    texts = [path.read_text() for folder in ("app", "lib") for path in (APP / folder).rglob("*.ts*")]
    counted = [text for text in texts if 'from "jobrelay' in text]
    assert not any(re.search(r"\b(relay|reader)\.\w|/v1/", text) for text in texts if text not in counted)
    assert 0 < sum(len(text.splitlines()) for text in counted) < 150


@pytest.fixture
def built():
    typescript.make("examples/photo-app/.next/BUILD_ID")
    expect.set_options(timeout=120_000)
    yield
    expect.set_options(timeout=None)


@pytest.fixture
async def idle_relay(cluster, tmp_path):
    """Its jobs run until the test ends them."""
    await asyncio.to_thread(cluster.ensure_running)
    async with Relay(cluster, tmp_path, run_seconds=3600) as relay:
        yield relay


@asynccontextmanager
async def running(command, port, stop_signal, **variables):
    process = subprocess.Popen([*command, "--port", str(port)], cwd=APP, env=with_node() | variables)
    try:
        await eventually(lambda: process.poll() is not None or is_listening(port), 300)
        assert process.poll() is None
        yield process
    finally:
        process.send_signal(stop_signal)
        await asyncio.to_thread(process.wait)


async def make_four(page, style, fail_one=False):
    await page.get_by_label("Photo").set_input_files(PHOTO)
    await page.get_by_label("Style").fill(style)
    await page.get_by_label("Let one fail").set_checked(fail_one)
    await page.get_by_role("button", name="Make four").click()


async def shows(page, images, statement):
    await expect(page.locator("img")).to_have_count(images)
    for image in await page.locator("img").all():
        await expect(image).to_have_js_property("naturalWidth", 64)
    await expect(page.locator("header p")).to_have_text(statement)


@pytest.mark.long
@pytest.mark.timeout(1200)
async def test_it_charges_once_through_a_reload_and_a_killed_backend(built, idle_relay, tmp_path):
    relay, port, accounts = idle_relay, free_port(), tmp_path / "accounts.json"
    url = f"http://127.0.0.1:{port}"
    relay.use_file((APP / "jobrelay.toml").read_text())
    relay.configure({"server.cors_origins": url, "timing.callback_retry_first_seconds": 0.5})
    await relay.start()

    def backend():
        variables = {"JOBRELAY_URL": relay.url, "JOBRELAY_API_KEY": relay.api_key, "NEXT_TELEMETRY_DISABLED": "1"}
        command = ["node_modules/.bin/next", "start", "--hostname", "127.0.0.1"]
        return running(command, port, signal.SIGKILL, APP_URL=url, ACCOUNTS_FILE=str(accounts), **variables)

    def entries():
        return sorted(credits for user in json.loads(accounts.read_text()).values() for credits in user.values())

    async def finish_all():
        for prediction_id in list(relay.sim.jobs):
            await relay.sim.finish(prediction_id)

    async with open_browser(await asyncio.to_thread(find_chromium)) as browser:
        page = await browser.new_page()
        async with backend():
            await page.goto(url)
            await page.get_by_role("button", name="Sign up").click()
            await make_four(page, "in ink", fail_one=True)
            await expect(page.locator("figcaption")).to_have_text(["running"] * 4)
            await page.get_by_role("button", name="Make four").click()
            await expect(page.get_by_role("button", name="Make four")).to_be_enabled()
            await page.reload()
            await expect(page.locator("progress[value='1']")).to_have_count(4)
            await shows(page, 0, "4 credits charged, 0 refunded")

        # The backend is dead, and the page still sees the jobs end.
        await finish_all()
        await shows(page, 3, "4 credits charged, 0 refunded")
        await expect(page.get_by_text("failed")).to_be_visible()

        async with backend():
            # Nothing has loaded the page, so only a callback can bring the refund.
            await page.goto("about:blank")
            await eventually(lambda: entries() == [-1, 1, 1, 1, 1], 300)
            await page.goto(url)
            for _ in range(2):
                await page.get_by_role("button", name="Upscale").first.click()
            await expect(page.locator(".upscale figcaption")).to_have_text("running")
            await finish_all()
            await shows(page, 4, "6 credits charged, 1 refunded")
            assert len(relay.sim.bills) == 5

            # The failed job cost nothing, so the budget has room for one more of these four.
            await make_four(page, "in oil")
            await expect(page.locator("main").get_by_role("alert")).to_have_text("Your budget is used up.")
            await expect(page.locator("progress[value='1']")).to_have_count(1)
            await shows(page, 4, "7 credits charged, 1 refunded")
            assert len(relay.sim.bills) == 6

            await page.get_by_role("button", name="Delete my account").click()
            await expect(page.get_by_role("button", name="Sign up")).to_be_visible()

    async def no_file_is_left():
        return not await relay.objects()

    await eventually(no_file_is_left, 120)
    assert (entries(), await relay.sql("SELECT count(*) FROM jobs WHERE erased_at IS NULL")) == ([], [(0,)])


@pytest.mark.long
@pytest.mark.timeout(1200)
async def test_one_command_runs_it_and_ctrl_c_stops_all_of_it(built, tmp_path):
    port = free_port()
    async with (
        running([sys.executable, "run.py", "--dir", tmp_path / "data"], port, signal.SIGINT) as process,
        open_browser(await asyncio.to_thread(find_chromium)) as browser,
    ):
        page = await browser.new_page()
        await page.goto(f"http://127.0.0.1:{port}")
        await page.get_by_role("button", name="Sign up").click()
        await make_four(page, "in ink", fail_one=True)
        await shows(page, 3, "4 credits charged, 1 refunded")
        started = psutil.Process(process.pid).children(recursive=True)
    assert process.returncode == 0 and started
    await eventually(lambda: not any(map(is_alive, started)))
