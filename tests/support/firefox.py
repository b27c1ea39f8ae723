"""A stock Firefox, which Playwright cannot drive, behind the few calls of its `Page` that we use.

It speaks WebDriver BiDi, on loopback.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

from stores import started
from websockets.sync.client import connect

KEYS = {"Tab": "\ue004", "Enter": "\ue006", "Shift": "\ue008", "Escape": "\ue00c"}
KEYS |= {"End": "\ue010", "Home": "\ue011", "ArrowLeft": "\ue012", "ArrowUp": "\ue013"}
KEYS |= {"ArrowRight": "\ue014", "ArrowDown": "\ue015"}


@contextmanager
def firefox_page(program, profile):
    flags = "--headless", "--offline", "--no-remote", "--remote-debugging-port=0"
    with started([program, *flags, "--profile", profile]) as process:
        said = (re.search(r"BiDi listening on (\S+)", line) for line in process.stderr)
        with connect(f"{next(filter(None, said))[1]}/session", proxy=None, max_size=None) as socket:
            yield Page(socket)


class Page:
    def __init__(self, socket):
        self._socket, self._count, self._listeners = socket, 0, defaultdict(list)
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])
        self.context = self.send("browsingContext.create", type="tab")["context"]
        self.mouse = SimpleNamespace(
            move=lambda x, y: self._act("pointer", {"type": "pointerMove", "x": x, "y": y}),
            down=lambda: self._act("pointer", {"type": "pointerDown", "button": 0}),
            up=lambda: self._act("pointer", {"type": "pointerUp", "button": 0}),
        )
        self.keyboard = SimpleNamespace(press=self._press)

    def send(self, method, **params):
        self._count += 1
        self._socket.send(json.dumps({"id": self._count, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60)))["type"] == "event":
            self._tell(reply["params"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def _tell(self, event):
        name = "request" if "request" in event else "console"
        for listener in self._listeners[name]:
            listener(SimpleNamespace(**event.get("request", event)))

    def on(self, event, listener):
        self._listeners[event].append(listener)

    def remove_listener(self, event, listener):
        self._listeners[event].remove(listener)

    def _act(self, kind, *actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self.send("input.performActions", context=self.context, actions=[source])

    def _press(self, chord):
        keys = [KEYS.get(key, key) for key in re.split(r"(?<=\w)\+", chord)]
        moves = [("keyDown", key) for key in keys] + [("keyUp", key) for key in keys[::-1]]
        self._act("key", *({"type": move, "value": key} for move, key in moves))

    def set_viewport_size(self, size):
        self.send("browsingContext.setViewport", context=self.context, viewport=size)

    def goto(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def evaluate(self, script, argument=None):
        called = f"(f => f instanceof Function ? f({json.dumps(argument)}) : f)({script})"
        options = {"target": {"context": self.context}, "awaitPromise": False}
        found = self.send(
            "script.evaluate", expression=f"JSON.stringify({called} ?? null)", **options
        )
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])

    def inner_text(self, selector):
        return self.evaluate("s => document.querySelector(s).innerText", selector)

    def focus(self, selector):
        self.evaluate("s => document.querySelector(s).focus()", selector)
