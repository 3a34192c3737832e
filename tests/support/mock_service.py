"""A detector behind HTTP, on loopback, whose answers a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def mock(answer):
    """A service with nothing but POST /v1/predict. Gives its address and the rows that it answered."""
    answered = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            rows = json.loads(self.rfile.read(int(self.headers["content-length"])))["rows"]
            status, headers, body = answer(rows)
            answered.extend(rows if status == 200 else [])
            # The client may have been killed meanwhile.
            with suppress(ConnectionError):
                self.send_response(status)
                for pair in headers.items():
                    self.send_header(*pair)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", answered
        finally:
            server.shutdown()
