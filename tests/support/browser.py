"""Debian's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.debian import fetch_debian, library_path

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
    """The program, and the variables that it needs."""
    if installed := shutil.which("chromium"):
        return installed, {}
    folder = fetch_debian("chromium", "chromium", "chromium-common", with_dependencies=True)
    # A system that has no fonts gets them, and their settings, from the folder too.
    fonts = {"FONTCONFIG_PATH": str(folder / "etc/fonts"), "XDG_DATA_HOME": str(folder / "usr/share")}
    return folder / "usr/lib/chromium/chromium", {"LD_LIBRARY_PATH": library_path(folder), **fonts}


@asynccontextmanager
async def open_browser(chromium):
    program, variables = chromium
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS, env=os.environ | variables)
        try:
            yield browser
        finally:
            await browser.close()
