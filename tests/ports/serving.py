"""Runs the server of mlx-lm or mlx-vlm on a free port of this machine."""

import contextlib
import json
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request


@contextlib.contextmanager
def serving(*command):
    """Yields a function that posts to it. Its output goes to the file `log`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path, **body):
        url, headers = f"http://127.0.0.1:{port}/v1/{path}", {
            "Content-Type": "application/json"
        }
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            try:
                with opener.open(request, timeout=300) as reply:
                    return json.load(reply)
            except urllib.error.HTTPError as error:
                if error.code != 503:  # mlx-vlm's answer while it loads a model.
                    raise
                time.sleep(0.1)
        raise TimeoutError(url)

    options = ["--host", "127.0.0.1", "--port", str(port)]
    with open("log", "w") as log:
        server = subprocess.Popen([*command, *options], stdout=log, stderr=log)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or not probe.connect_ex(
                    ("127.0.0.1", port)
                ):
                    break
            time.sleep(0.1)
        yield post
        server.terminate()
        assert server.wait(60) == -signal.SIGTERM
    finally:
        server.kill()
        server.wait()
