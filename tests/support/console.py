"""A person at the console, over plain HTTP."""

import html
import re

from tests.support.waiting import eventually

BLIND = {"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False}
ROUTE = """
[routes."paint/v1"]
shadow_safe = true
shadow = { provider = "replicate", model = "acme/shadow", share = 1, jobs_per_day_max = 100 }
targets = [{ provider = "replicate", model = "acme/painter" }, { provider = "replicate", model = "acme/canary" }]
"""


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
