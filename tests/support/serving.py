"""An ASGI app on a thread's server, and the plainest of clients."""

import contextlib
import http.client
import json
import socket
import threading

import uvicorn

from support.waiting import until_sync


class Client:
    def __init__(self, port, prefix=""):
        self.port, self.prefix, self.address = port, prefix, f"127.0.0.1:{port}{prefix}"

    def send(self, path, body=None, **headers):
        """Returns the connection, whose answer is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): text for name, text in headers.items()}
        connection.request("GET" if body is None else "POST", self.prefix + path, body, headers)
        return connection

    def __call__(self, path, body=None, **headers):
        return answer_of(self.send(path, body, **headers))

    def until_ready(self):
        until_sync(lambda: self("/v2/health/ready")[0] == 200)
        return self


def answer_of(connection):
    """The status, and the JSON or text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        content = response.read()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(content) if is_json else content.decode()


@contextlib.contextmanager
def serving(app, prefix=""):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Client(listener.getsockname()[1], prefix)
        finally:
            until_sync(lambda: server.started)
            server.should_exit = True
            thread.join()


def request(number=1, **parameters):
    """For `add_one`."""
    tensor = {"name": "x", "shape": [1, 4], "datatype": "INT32", "data": [number] * 4}
    return {"inputs": [tensor], "parameters": parameters}
