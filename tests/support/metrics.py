"""Reading `/metrics` as Prometheus does, and the files in `deploy/` that query it."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS, DASHBOARD = DEPLOY / "alerts.yml", DEPLOY / "grafana-dashboard.json"


def dashboard_queries():
    return [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def total(self, name, **labels):
        """None if there is no such series."""
        found = [
            it.value for it in self.samples if it.name == f"jobrelay_{name}" and labels.items() <= it.labels.items()
        ]
        return sum(found) if found else None


async def scrape(http, url="", until=lambda page: True, seconds=60):
    async def satisfying():
        page = Page((await http.get(f"{url}/metrics")).raise_for_status().text)
        return page if until(page) else None

    return await eventually(satisfying, seconds)
