"""A person at the console, over plain HTTP or in a browser."""

import html
import re
from urllib.parse import urlencode

from playwright.async_api import expect

from jobrelay.ledger.keys import find_key
from jobrelay.operations.setup import open_database
from tests.support.waiting import eventually

BLIND = {"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False}
ROUTE = """
[routes."paint/v1"]
shadow_safe = true
shadow = { provider = "replicate", model = "acme/shadow", share = 1, jobs_per_day_max = 100 }
targets = [{ provider = "replicate", model = "acme/painter" }, { provider = "replicate", model = "acme/canary" }]
"""
_OVERFLOWING = """() => [...document.querySelectorAll("html, .top nav, .card, .tile, .card td, .card summary > *")]
    .filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.outerHTML.slice(0, 200))"""
_FIGURES = """() => [...document.querySelectorAll("a.figure, a.tile[href*='/jobs']")]
    .map((it) => [parseInt((it.querySelector("strong") ?? it).textContent), it.href])"""


def csrf_in(response):
    return re.search(r'name="csrf" value="(\w+)"', response.text)[1]


def words_of(response):
    """What a reader sees of a page's main part."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text.partition("<main")[2])).split())


def jobs_in(response):
    return list(dict.fromkeys(re.findall(r'(?:href="/console/jobs/|name="job" value=")(job_\w+)"', response.text)))


async def post_login(http, key, headers=None, **fields):
    csrf = csrf_in(await http.get("/console/login"))
    return await http.post("/console/login", data={"csrf": csrf, "key": key, **fields}, headers=headers)


class Person:
    @classmethod
    async def log_in(cls, relay, key):
        self = cls()
        self.http = relay.http_with()
        assert (await post_login(self.http, key)).status_code == 303
        self.csrf = csrf_in(await self.get("/reviews"))
        return self

    async def get(self, path, expect=200, **query):
        response = await self.http.get(f"/console{path}", params=query or None)
        assert expect in (None, response.status_code), (path, response.status_code, words_of(response))
        return response

    async def reads(self, path, expect=200, **query):
        return words_of(await self.get(path, expect, **query))

    async def post(self, path, expect=303, **fields):
        response = await self.http.post(f"/console{path}", data={"csrf": self.csrf, **fields})
        assert expect in (None, response.status_code), (path, response.status_code, words_of(response))
        return response

    async def is_told(self, path, **fields):
        """Post a form, and return the notice on the page that follows."""
        page = await self.http.get((await self.post(path, **fields)).headers["location"], follow_redirects=True)
        return html.unescape(re.search(r'role="status">([^<]*)', page.text)[1])


class Visitor:
    """A person with a browser of their own, who says yes to every question."""

    @classmethod
    async def log_in(cls, relay, browser, url, tenant, role):
        self = cls()
        self.url, self.tenant, self.errors, self.key = f"{url}/console", tenant, [], await relay.new_key(tenant, role)
        async with open_database(relay.settings) as database:
            self.key_id = (await find_key(database, self.key)).key_id
        self.client = relay.client_with(self.key)
        self.page = await (await browser.new_context(viewport={"width": 1280, "height": 800})).new_page()
        self.main = self.page.locator("main")
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.on("pageerror", lambda error: self.errors.append(error.message))
        await self.open("/login", next="/console/groups")
        await self.enter_key()
        return self

    async def enter_key(self):
        await self.page.get_by_label("API key").fill(self.key)
        await self.press("Log in")

    async def open(self, path, **query):
        await self.page.goto(f"{self.url}{path}?{urlencode(query)}".rstrip("?"))

    async def press(self, name, role="button", within=None):
        async with self.page.expect_navigation(timeout=60_000):
            await (within or self.page).get_by_role(role, name=name, exact=True).click()

    async def is_told(self, text):
        await expect(self.page.get_by_role("status")).to_contain_text(text, timeout=60_000)

    async def assert_fits(self):
        """Nothing may stick out of its card or out of the window, on a phone or on a desktop."""
        for width in (390, 1280):
            await self.page.set_viewport_size({"width": width, "height": 800})
            assert await self.page.evaluate(_OVERFLOWING) == [], (self.page.url, width)

    async def figures_that_hold(self):
        """Return every count of jobs on the page, after checking that its link lists that many jobs."""
        figures = await self.page.evaluate(_FIGURES)
        for number, href in figures:
            assert (await (await self.page.request.get(href)).text()).count('class="pick"') == number, href
        return [number for number, _ in figures]


async def twins_in_review(relay, client, model, job_input):
    """Two equal jobs whose replies are lost, so that each has both provider jobs as candidates."""
    relay.sim.faults.update(BLIND)
    for key in ("twin-1", "twin-2"):
        await client.submit("replicate", model, job_input, key=key)

    async def both():
        reviews = [it for it in await relay.reviews() if len(it.candidates) == 2]
        return reviews if len(reviews) == 2 else None

    reviews = await eventually(both)
    relay.sim.faults.update({"lost_create_reply": 0})
    return reviews
