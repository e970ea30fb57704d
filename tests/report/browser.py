"""Opening a report in Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services reach nothing either.
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@contextlib.contextmanager
def opened(browser, path, width, height=900, **options):
    """The page with all its open charts drawn. It must ask for nothing but itself, and complain of nothing."""
    with browser.new_context(viewport={"width": width, "height": height}, offline=True, **options) as context:
        page, trouble = context.new_page(), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.goto(path.absolute().as_uri())
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        yield page
        assert not trouble, trouble
