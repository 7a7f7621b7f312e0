"""A stand-in for Hugging Face on the loopback interface, with one repository."""

import hashlib
import http.server
import json
import os
import re
import threading


class Hub(http.server.ThreadingHTTPServer):
    """`files` has the contents by name, and `downloads` the names that were fetched whole."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.files, self.commit, self.downloads = home, {}, "1" * 40, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def environment(self, offline=False):
        return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.partition("/resolve/main/")[2]
        listing = {
            "id": "owner/name",
            "sha": hub.commit,
            "siblings": [{"rfilename": one} for one in hub.files],
        }
        body = hub.files[name] if name else json.dumps(listing).encode()
        span = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if span else 200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        body = body[: int(span[1]) + 1] if span else body
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", hub.commit)
        self.end_headers()
        hub.downloads += [name] * bool(name and not span and self.command == "GET")
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *message):
        pass
