"""The demo's installation: two simulated providers, their prices, and a route over both."""

from decimal import Decimal

from jobrelay.sim.fal import HISTORY_PATH, KEYS_PATH, STORAGE_PATH
from jobrelay.sim.simulator import API_KEY

ROUTE = "image"
MODEL = "black-forest-labs/flux-schnell"
FAL_MODEL = "fal-ai/flux/schnell"
PRICES = {"replicate": Decimal("0.003"), "fal": Decimal("0.004")}  # Of those two models.


def settings_text(port: int, replicate_port: int, fal_port: int) -> str:
    """Waits are cut from minutes to seconds. Nothing else differs from a real installation."""
    fal_url = f"http://127.0.0.1:{fal_port}"
    account = f"""\
api_key = "{API_KEY}"
asset_hosts = ["127.0.0.1"]
creates_per_second = 200
reads_per_second = 200"""
    return f"""\
public_url = "http://127.0.0.1:{port}"
log_level = "error"

[timing]
poll_first_with_webhooks_seconds = 1
proof_grace_seconds = 3

[providers.replicate]
kind = "replicate"
base_url = "http://127.0.0.1:{replicate_port}/v1"
{account}
prices = {{ "{MODEL}" = {{ per_job = {PRICES["replicate"]} }}, "*" = {{ per_job = 0.03 }} }}

[providers.fal]
kind = "fal"
base_url = "{fal_url}"
keys_url = "{fal_url}{KEYS_PATH}"
history_url = "{fal_url}{HISTORY_PATH}"
storage_url = "{fal_url}{STORAGE_PATH}"
{account}
prices = {{ "{FAL_MODEL}" = {{ per_job = {PRICES["fal"]} }}, "*" = {{ per_job = 0.02 }} }}

[routes.{ROUTE}]
shadow = {{ provider = "replicate", model = "stability-ai/sdxl", share = 0.3, jobs_per_day_max = 5000 }}
targets = [
    {{ provider = "replicate", model = "{MODEL}", weight = 75 }},
    {{ provider = "fal", model = "{FAL_MODEL}", weight = 25, fallback = true, output = "$.images[*].url" }},
]
"""
