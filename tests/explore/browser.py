"""Drives a headless Chromium over its DevTools pipe, with no port and no network."""

import base64
import json
import os
import select
import shutil
import subprocess

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *(
        "--disable-component-update",
        "--disable-sync",
        "--remote-debugging-pipe",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # as root it does not start otherwise
]
PATIENCE = 120  # seconds


class Browser:
    def __init__(self, folder):
        # Chromium reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", CHROMIUM, *FLAGS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([*command, f"--user-data-dir={folder}", "about:blank"], bufsize=0, **pipes)
        self.unread, self.count, self.events, self.session = b"", 0, [], {}
        page = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **page)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def close(self):
        self.process.terminate()
        self.process.communicate()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            self.unread += (more := self.process.stdout.read(1 << 20))
            assert more, "Chromium has ended"
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self.count += 1
        message = {"id": self.count, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.count:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def heard(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def errors(self):
        return self.heard("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")

    def open(self, path, width=1280, height=800):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.send("Page.navigate", url=path.absolute().as_uri())
        while not self.heard("Page.loadEventFired"):
            self.receive()
        while self.run("document.getElementById('graph').hidden"):
            assert not self.errors()

    def run(self, script):
        """Its value, once the page has been drawn."""
        drawn = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
        answer = self.send(
            "Runtime.evaluate", expression=f"{drawn}.then(() => {script})", awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Those of the elements that can be seen."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{found}.filter((each) => each.checkVisibility()).map((each) => each.innerText)")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def centre(self, selector, text=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        first = f"{found}.find((each) => each.innerText.includes({json.dumps(text)}))"
        self.run(f"{first}.scrollIntoView({{block: 'nearest'}})")
        box = self.run(f"{first}.getBoundingClientRect().toJSON()")
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def drag(self, x, y, across=0, down=0):
        moves = ("Pressed", x, y), ("Moved", x + across, y + down), ("Released", x + across, y + down)
        for kind, x, y in moves:
            self.send("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, button="left", clickCount=1)

    def click(self, selector, text=""):
        self.drag(*self.centre(selector, text))

    def press(self, *keys):
        for key in keys:
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, text=key if len(key) == 1 else "")
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key)

    def screenshot(self):
        self.run("null")
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])
