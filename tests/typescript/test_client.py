"""The TypeScript client against a real installation: in Node, in Chromium, and installed from its package."""

import asyncio
import json
import shutil

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support import typescript
from tests.support.browser import find_chromium, open_browser
from tests.support.endpoint import Endpoint
from tests.support.pages import blocks
from tests.support.relay import MODEL
from tests.support.shared import shared_installation
from tests.support.typescript import CLIENT, ROOT

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", autouse=True)
def built():
    typescript.make("clients/typescript/build/page.js")


@pytest.fixture(scope="module")
def shared_relay(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "prices.toml").write_text(f'[providers.replicate.prices]\n"{MODEL}" = {{ per_job = 0.25 }}\n')
    settings = {
        "config": folder / "prices.toml",
        "callbacks.private_hosts": "127.0.0.1",
        "server.cors_origins": "http://127.0.0.1:*",
    }
    with shared_installation(cluster, folder, settings=settings) as relay:
        yield relay


def access(tenant):
    return {"JOBRELAY_URL": tenant.url, "JOBRELAY_API_KEY": tenant.api_key}


def test_the_generated_types_are_current():
    is_current = typescript.TYPES.read_text() == typescript.generated_types()
    assert is_current, "Run `make contracts`."


def test_no_lock_file_names_a_registry():
    for folder in (CLIENT, ROOT / "examples" / "photo-app"):
        packages = json.loads((folder / "package-lock.json").read_text())["packages"]
        assert packages and [name for name, it in packages.items() if "://" in it.get("resolved", "")] == []


@pytest.mark.parametrize("name", sorted(path.stem for path in CLIENT.glob("test/*.test.ts")))
def test_in_node(name, tenant, shared_relay):
    command = ["node", "--test", "--test-timeout=300000", "--test-reporter=tap", f"build/{name}.js"]
    assert "\nok 1 " in typescript.run(*command, SIM_URL=shared_relay.sim.url, **access(tenant))


def test_the_package_installs_into_an_empty_project_and_runs_the_guide(tenant, tmp_path):
    # Packing builds it anew, so that happens in a copy, and not under the other tests.
    source = shutil.copytree(CLIENT, tmp_path / "source", ignore=shutil.ignore_patterns("node_modules", "dist"))
    (source / "node_modules").symlink_to(CLIENT / "node_modules")
    typescript.run("npm", "pack", "--pack-destination", tmp_path, cwd=source)

    project = tmp_path / "project"
    project.mkdir()
    (project / "package.json").write_text('{"type": "module"}')
    examples = [block.text for block in blocks("ts") if block.name.startswith("typescript#")]
    for number, text in enumerate(examples):
        (project / f"{number}.ts").write_text(text)
    typescript.run("npm", "install", "--no-audit", "--prefer-offline", next(tmp_path.glob("*.tgz")), cwd=project)
    assert sorted(path.name for path in project.glob("node_modules/[!.]*")) == ["eventsource-parser", "jobrelay"]
    options = ["--strict", "--module", "nodenext", "--target", "es2022", "--skipDefaultLibCheck"]
    typescript.run(CLIENT / "node_modules/.bin/tsc", *options, *project.glob("*.ts"), cwd=project)
    assert typescript.run("node", "0.js", cwd=project, **access(tenant)) == "completed image/png\n"


async def test_the_hook_follows_jobs_from_another_origin(tenant):
    async def blank(request):
        return web.Response(text="<!doctype html><body>", content_type="text/html")

    writing = await tenant.submit({"tokens": ["A ", "fox"]})
    painting = await tenant.submit()
    held = await tenant.submit({"hold": True, "bar_seconds": 0.001})
    job_ids = [job.job_id for job in (writing, painting, held)]
    token = (await tenant.http.post("/v1/tokens", json={"job_ids": job_ids})).json()["token"]

    async with Endpoint(blank) as site, open_browser(await asyncio.to_thread(find_chromium)) as browser:
        page = await browser.new_page()
        await page.goto(site.url)
        await page.add_script_tag(path=CLIENT / "build" / "page.js")

        async def shows(job_id, text):
            await page.evaluate("props => show(props)", {"url": tenant.url, "token": token, "jobId": job_id})
            await expect(page.locator("p")).to_have_text(text, timeout=120_000)

        # A browser has six connections to a host, so a stream that stayed open would soon block the next.
        for _ in range(7):
            await shows(held.job_id, "running|1")
            await shows(None, "nothing")
        await shows(writing.job_id, "completed|A fox")
        await shows("job_unknown", "ApiError")
        await shows(painting.job_id, "completed")
        await expect(page.locator("img")).to_have_js_property("naturalWidth", 64, timeout=120_000)
        await shows(held.job_id, "running|1")
        await tenant.client.cancel(held.job_id)
        await shows(held.job_id, "canceled|1")
