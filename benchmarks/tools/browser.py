"""Open a page in headless Chromium with no network, through ChromeDriver's own HTTP protocol."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
_FACTS = """return {
    overflow: document.documentElement.scrollWidth - window.innerWidth,
    width: window.innerWidth,
    height: document.documentElement.scrollHeight,
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    scripts: document.scripts.length,
    requests: performance.getEntriesByType("resource").map(entry => entry.name),
    text: document.body.innerText,
}"""


class Browser:
    def __init__(self, address):
        self._address = address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(self, binary, profile):
        flags = [*_FLAGS, f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        wanted = {"goog:chromeOptions": {"binary": binary, "args": flags}}
        wanted["goog:loggingPrefs"] = {"browser": "ALL"}
        session = self.call("/session", {"capabilities": {"alwaysMatch": wanted}})
        self._address += f"/session/{session['sessionId']}"
        speeds = {"latency": 0, "downloadThroughput": 0, "uploadThroughput": 0}
        self._devtools("Network.enable")
        self._devtools("Network.emulateNetworkConditions", offline=True, **speeds)

    def open(self, page, width):
        """Load a page at this width. Returns `_FACTS`, and the console's errors and warnings."""
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("/url", {"url": page.resolve().as_uri()})
        facts = self.call("/execute/sync", {"script": _FACTS, "args": []})
        log = self.call("/se/log", {"type": "browser"})
        return facts | {
            "errors": [e["message"] for e in log if e["level"] in ("SEVERE", "WARNING")]
        }

    def screenshot(self, path, width, height):
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        shot = self._devtools("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))

    def call(self, path, body, method="POST"):
        request = urllib.request.Request(
            self._address + path, json.dumps(body).encode(), method=method
        )
        with self._opener.open(request, timeout=120) as answer:
            return json.load(answer)["value"]

    def _devtools(self, command, **params):
        return self.call("/goog/cdp/execute", {"cmd": command, "params": params})


@contextmanager
def chromium():
    binary = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not (binary and shutil.which("chromedriver")):
        sys.exit("This needs chromium and chromedriver on the PATH.")
    with (
        tempfile.TemporaryDirectory() as profile,
        subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver,
    ):
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            browser = Browser(f"http://127.0.0.1:{next(filter(None, ports))[1]}")
            browser.start(binary, profile)
            try:
                yield browser
            finally:
                browser.call("", {}, "DELETE")
        finally:
            driver.terminate()
