"""--data by a Hugging Face id, through the real `datasets`, against a stand-in for the Hub."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.helpers import ROOT, run
from tests.inputs import chat

COMMIT = "c0" * 20
FILES = {
    f"{split}.jsonl": "".join(json.dumps(chat(split, str(number))) + "\n" for number in range(count)).encode()
    for split, count in (("train", 5), ("test", 2))
}
LISTING = [{"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in FILES.items()]


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = urlsplit(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/org/chats/resolve/" in path:
            content = FILES.get(path.rpartition("/")[2])
        elif path.startswith("/api/datasets/org/chats"):
            about = {"id": "org/chats", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            content = json.dumps(LISTING if "/tree/" in path or "/paths-info/" in path else about).encode()
        else:
            content = None
        self.send_response(404 if content is None else 200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content or b"").hexdigest()}
        headers |= {"X-Error-Code": "EntryNotFound" if "/org/chats/" in path else "RepoNotFound"} if not content else {}
        for name, value in (headers | {"Content-Length": len(content or b"")}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content or b"")

    do_GET = do_HEAD = do_POST = answer


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_data_set_is_fetched_once_and_a_missing_one_is_named(tmp_path, hub):
    def planned(*flags, **more):
        variables = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf"), "HF_UPDATE_DOWNLOAD_COUNTS": "0", **more}
        command = [sys.executable, "-m", "perf_scripts", "llm", *flags, "--dry-run", "--json"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return run(*command, cwd=tmp_path, env=inherited | variables | {"PYTHONPATH": str(ROOT)})

    both = "--data", "org/chats", "--val-data", "org/chats"
    for outcome in (planned(*both), planned(*both, HF_HUB_OFFLINE="1")):
        assert outcome.status == 0, outcome.stderr
        assert (outcome.json["data"]["samples"], outcome.json["data"]["validation_samples"]) == (5, 2)
        assert outcome.json["plan"]["data"]["path"] == str(tmp_path / "hf/megarecipes-data/org--chats/train")
    missing = planned("--data", "org/other")
    assert missing.rules == ["data"] and "org/other is no path, and cannot be fetched" in missing.stderr
