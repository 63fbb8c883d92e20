"""Drives an unpatched Firefox over WebDriver BiDi. Playwright needs a build of its own."""

import contextlib
import json
import re
import subprocess
import time

import websocket


class Firefox:
    def __init__(self, connection):
        self._connection, self._sent = connection, 0
        self.errors, self.requests = [], []
        self.send("session.new", capabilities={})
        self.context = self.send("browsingContext.create", type="tab")["context"]
        self.send("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"], contexts=[self.context])
        self.send("browsingContext.setViewport", context=self.context, viewport={"width": 1440, "height": 900})

    def send(self, method, **params):
        self._sent += 1
        self._connection.send(json.dumps({"id": self._sent, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv())).get("id") != self._sent:
            if message["method"] == "network.beforeRequestSent":
                self.requests.append(message["params"]["request"]["url"])
            elif message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def wait_for(self, expression):
        """Its value, once that is truthy."""
        deadline = time.monotonic() + 60
        script = {"expression": f"JSON.stringify(({expression}) || null)", "awaitPromise": False}
        while True:
            answer = self.send("script.evaluate", target={"context": self.context}, **script)
            if answer["type"] == "success" and (found := json.loads(answer["result"]["value"])):
                return found
            assert time.monotonic() < deadline, (expression, answer, self.errors)
            time.sleep(0.05)

    def click(self, x, y, times=1):
        press = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self._act("pointer", [{"type": "pointerMove", "x": round(x), "y": round(y)}, *press * times])

    def type(self, text):
        self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def _act(self, kind, actions):
        self.send(
            "input.performActions", context=self.context, actions=[{"type": kind, "id": kind, "actions": actions}]
        )


@contextlib.contextmanager
def firefox(program, profile):
    profile.mkdir()
    words = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
            connection = websocket.create_connection(f"{address}/session", timeout=120, suppress_origin=True)
            with contextlib.closing(connection):
                yield Firefox(connection)
        finally:
            process.kill()
