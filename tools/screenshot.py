"""Draws the README's picture of the browser: python tools/screenshot.py CACHE [KEY...] > docs/browse.svg"""

import asyncio
import re
import sys

from jaxcache_cli.cli.browser.app import Browser
from jaxcache_cli.ops.resolve import open_cache
from jaxcache_cli.settings import locate


async def draw(place: str, keys: list[str]) -> str:
    app = Browser(open_cache(locate(place)))
    app.title, app.ansi_color = "jaxcache browse", False
    async with app.run_test(size=(100, 14)) as pilot:
        for key in ["home", *keys]:
            await app.workers.wait_for_complete()
            await pilot.pause(0.5)
            await pilot.press(key)
        await pilot.pause(0.5)
        # The picture must load nothing from elsewhere.
        return re.sub(r"(?s)@font-face \{.*?\}", "", app.export_screenshot(simplify=True))


print(asyncio.run(draw(sys.argv[1], sys.argv[2:])))
