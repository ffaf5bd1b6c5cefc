"""examples/browser, set up step by step as the manual says, in a real browser."""

import functools
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import kvport
from browser import missing, open_browser
from kvport_exporter import export

ROOT = Path(__file__).parents[2]


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def status_of(browser, url):
    browser.open(url)
    browser.wait_for("!document.querySelector('#status').textContent.startsWith('Loading')")
    return browser.text("#status")


def submit(browser, prompt):
    browser.type("textarea", prompt)
    browser.click("button")
    browser.wait_for("!document.querySelector('button').disabled")


@pytest.mark.slow
def test_the_example_page_names_each_missing_step_and_then_gives_our_tokens(tmp_path):
    npm, site = shutil.which("npm") or missing("npm"), tmp_path / "site"
    shutil.copytree(ROOT / "examples" / "browser", site, ignore=shutil.ignore_patterns("node_modules", "model"))
    with open_browser() as browser, serving(site) as url:
        assert "needs a server" in status_of(browser, (site / "index.html").as_uri())
        assert "npm install" in status_of(browser, url)
        subprocess.run([npm, "install", "--ignore-scripts"], cwd=site, check=True)
        status = status_of(browser, url)
        assert ("npm install" in status, "kvport export" in status) == (False, True)
        assert browser.evaluate("document.querySelector('button').disabled")

        export(ROOT / "tests" / "data" / "checkpoints" / "nanogpt-char", site / "model", layout="folder")
        ours = kvport.load(site / "model").generate("3 belsa", temperature=0, max_new_tokens=25)
        assert status_of(browser, url) == ""
        submit(browser, "3 belsa")
        assert browser.text("output") == "3 belsa" + ours.text, browser.text("#status")
        submit(browser, "3 bélsa")
        assert '"é" (U+00E9) is not in' in browser.text("#status")
        assert browser.text("output") == "3 belsa" + ours.text
