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
NANOGPT = ROOT / "tests" / "data" / "checkpoints" / "nanogpt-char"
PADDED_BATCH = """(async () => {
    const library = await import(new URL("node_modules/@huggingface/transformers/dist/transformers.min.js", location));
    const tokenizer = await library.AutoTokenizer.from_pretrained("model");
    const model = await library.AutoModelForCausalLM.from_pretrained("model", { device: "wasm" });
    tokenizer.pad_token_id = 0;
    const inputs = tokenizer(["3 belsa", "3"], { padding: true });
    return model.generate({ ...inputs, max_new_tokens: 1 }).then(() => "no error", String);
})()"""


class Uncached(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cache-Control", "no-store")  # The test replaces the model.
        super().end_headers()


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Uncached, directory=folder)) as server:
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


def check_first_steps(browser, url, site):
    assert "needs a server" in status_of(browser, (site / "index.html").as_uri())
    assert "npm install" in status_of(browser, url)
    npm = shutil.which("npm") or missing("npm")
    # The optional packages are native libraries for Node.js, and the audit is one more request that can stall.
    command = [npm, "install", "--ignore-scripts", "--omit=optional", "--no-audit", "--no-fund"]
    subprocess.run(command, cwd=site, stdin=subprocess.DEVNULL, check=True, timeout=400)
    status = status_of(browser, url)
    assert ("npm install" in status, "kvport export" in status) == (False, True)
    assert browser.evaluate("document.querySelector('button').disabled")


@pytest.mark.slow
def test_the_example_page_names_each_missing_step_and_then_gives_our_tokens(tmp_path):
    site = tmp_path / "site"
    shutil.copytree(ROOT / "examples" / "browser", site, ignore=shutil.ignore_patterns("node_modules", "model"))
    with open_browser() as browser, serving(site) as url:
        check_first_steps(browser, url, site)
        for precision in ("int4", "int8", "fp32"):
            export(NANOGPT, site / "model", layout="folder", precision=precision, calibration="none")
            ours = kvport.load(site / "model").generate("3 belsa", temperature=0, max_new_tokens=25)
            assert status_of(browser, url) == ""
            submit(browser, "3 belsa")
            assert browser.text("output") == "3 belsa" + ours.text, (precision, browser.text("#status"))
        submit(browser, "3 bélsa")
        assert '"é" (U+00E9) is not in' in browser.text("#status")
        assert browser.text("output") == "3 belsa" + ours.text
        assert "cannot take this padded batch" in browser.evaluate(PADDED_BATCH)
