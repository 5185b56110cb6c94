"""Debian's Chromium, driven by Playwright."""

import fcntl
import os
import shutil
import subprocess
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from jobrelay.local.fetch import cache_folder

INSTALL = "apt-get update && apt-get install --yes --no-install-recommends chromium"
# Without these, Chromium calls its maker's servers.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)


def find_chromium():
    """Root installs it if it is missing. Anyone else is told how to."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "chromium.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        said = ""
        if not shutil.which("chromium") and os.geteuid() == 0:
            environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            said = subprocess.run(INSTALL, shell=True, env=environment, capture_output=True, text=True).stderr
    program = shutil.which("chromium")
    assert program, f"This test needs `chromium` on PATH. On Debian, run as root: {INSTALL}\n{said[-1000:]}"
    return program


@asynccontextmanager
async def open_browser(program):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        try:
            yield browser
        finally:
            await browser.close()
