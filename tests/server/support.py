"""A server on a thread of this process, and the ways in which the tests call it."""

import contextlib
import http.client
import json
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from jaxops._server import hosting, limits
from jaxops._server.app import App
from jaxops._server.guard import Guard

NAME, CONTEXT = "scripted", 2048
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
CALL_TOKEN = 260
ENDLESS = {"prompt": "a", "max_tokens": -1}  # The model repeats it.


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Remote:
    def __init__(self, port, key="none"):
        self.port, self._key = port, key
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key,
            max_retries=0,
            timeout=120,
        )

    def send(self, path, body=None, headers=(), method=None):
        """The connection, before anything is read from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, dict(headers))
        return connection

    def fetch(self, *request, **details):
        with contextlib.closing(self.send(*request, **details)) as connection:
            response = connection.getresponse()
            response.data = response.read()
            return response

    def ask(self, *request, **details):
        """The status, and the JSON."""
        response = self.fetch(*request, **details)
        return response.status, json.loads(response.data)

    def metrics(self):
        text = self.fetch("/metrics", headers={"X-Api-Key": self._key}).data.decode()
        families = text_string_to_metric_families(text)
        return {
            "_".join([x.name.removeprefix("jaxops_"), *x.labels.values()]): x.value
            for family in families
            for x in family.samples
        }

    def wait_for(self, **values):
        eventually(lambda: values.items() <= self.metrics().items())


class Server(Remote):
    def __init__(self, service, guard=None, max_requests=limits.REQUESTS):
        guard, self.listener = guard or Guard(), hosting.listen("127.0.0.1", 0)
        super().__init__(self.listener.getsockname()[1], *list(guard.keys)[:1])
        self._server = hosting.server_of(App(service, guard, max_requests))
        self._thread = threading.Thread(
            target=self._server.run, args=[[self.listener]], daemon=True
        )

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self._server.should_exit = True
        self._thread.join(60)
        assert not self._thread.is_alive()
