"""A model server in miniature. Its weights and its name come from the site's own folder."""

import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

with open("site/model.json") as file:
    MODEL = json.load(file)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        try:
            answer = {"model": MODEL["name"], "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}
            if url.path != "/health":
                inputs = map(float, parse_qs(url.query)["x"][0].split(","))
                answer["y"] = sum(w * x for w, x in zip(MODEL["weights"], inputs, strict=True))
        except (KeyError, ValueError):
            self.send_error(400, f"ask for /predict?x= with {len(MODEL['weights'])} numbers")
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() + b"\n")

    def log_request(self, *_):
        pass


with ThreadingHTTPServer((MODEL["listen"], int(sys.argv[1])), Handler) as server:
    server.daemon_threads = False  # so that requests under way are answered before it exits
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
    server.serve_forever(poll_interval=0.1)
