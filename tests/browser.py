"""Headless Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

_ARGUMENTS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # A page that needs the network fails.
    "--window-size=900,700",
]
if hasattr(os, "geteuid") and os.geteuid() == 0:
    _ARGUMENTS.append("--no-sandbox")  # Chromium does not start as root with one.

TAB, ENTER, SHIFT, CONTROL, ESCAPE = "\ue004", "\ue007", "\ue008", "\ue009", "\ue00c"


class Browser:
    """One tab. Elements are named by CSS selector."""

    def __init__(self, client, session):
        self._client = client
        self._session = session

    def open(self, url):
        self._call("url", url=url)

    def reload(self):
        self._call("refresh")

    def back(self):
        self._call("back")

    def new_tab(self):
        """Close the tab, and go on in a new one."""
        handle = self._call("window/new", type="tab")["handle"]
        _value(self._client.delete(f"{self._session}/window"))
        self._call("window", handle=handle)

    def forget(self, origin):
        """Drop what an origin has stored. A new tab has no session storage."""
        self.new_tab()
        stored = {"origin": origin, "storageTypes": "local_storage"}
        self._call("goog/cdp/execute", cmd="Storage.clearDataForOrigin", params=stored)

    def press(self, *chords):
        """Press keys wherever the focus is. Those of one string are held together."""
        moves = [{"type": move, "value": key} for chord in chords for move in ("keyDown", "keyUp") for key in chord]
        self._call("actions", actions=[{"type": "key", "id": "keyboard", "actions": moves}])

    def evaluate(self, expression):
        return self._call("execute/sync", script=f"return {expression}", args=[])

    def wait_for(self, expression, seconds=60):
        """The expression's value, once it is true."""
        deadline = time.monotonic() + seconds
        while not (value := self.evaluate(expression)):
            assert time.monotonic() < deadline, f"Never true: {expression}\n{self.errors()}"
            time.sleep(0.05)
        return value

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).textContent")

    def type(self, selector, text):
        element = self._find(selector)
        self._call(f"{element}/clear")
        self._call(f"{element}/value", text=text)

    def click(self, selector):
        self._call(f"{self._find(selector)}/click")

    def emulate(self, width, height, scheme="light", scale=1, touch=False):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self._call("goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=metrics)
        self._call("goog/cdp/execute", cmd="Emulation.setTouchEmulationEnabled", params={"enabled": touch})
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params={"features": features})

    def errors(self):
        """The errors in the console since the last call."""
        return [entry["message"] for entry in self._call("se/log", type="browser") if entry["level"] == "SEVERE"]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(_value(self._client.get(f"{self._session}/screenshot"))))

    def _find(self, selector):
        (element,) = self._call("element", using="css selector", value=selector).values()
        return f"element/{element}"

    def _call(self, command, **arguments):
        return _value(self._client.post(f"{self._session}/{command}", json=arguments))


def _value(response):
    assert response.is_success, response.text
    return response.json()["value"]


def missing(programs):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {programs} on PATH")


@contextmanager
def open_browser():
    """Skips the test where Chromium is not installed, except in CI."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        missing("chromium and chromedriver")
    options = {"goog:chromeOptions": {"binary": chromium, "args": _ARGUMENTS}}
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            port = next(
                found[1] for line in process.stdout if (found := re.search(r"successfully on port (\d+)", line))
            )
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                started = _value(client.post("/session", json={"capabilities": {"alwaysMatch": options}}))
                session = f"/session/{started['sessionId']}"
                try:
                    yield Browser(client, session)
                finally:
                    client.delete(session)
        finally:
            process.kill()  # Leaving the block waits for it, with no time limit.
