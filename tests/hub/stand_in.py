"""A stand-in for the Hub on loopback: the routes that the real client calls to publish, kept in memory."""

import base64
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_madeUpTokenThatMayWrite"
READ_ONLY_TOKEN = "hf_madeUpTokenThatMayOnlyRead"
USER = "ada"

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = {
    "create": r"/api/repos/create",
    "validate": r"/api/validate-yaml",
    "auth_check": rf"/api/models/{_REPO}/auth-check/write",
    "branch": rf"/api/models/{_REPO}/branch/(?P<branch>.+)",
    "preupload": rf"/api/models/{_REPO}/preupload/(?P<branch>.+)",
    "commit": rf"/api/models/{_REPO}/commit/(?P<branch>.+)",
    "info": rf"/api/models/{_REPO}",
    "dataset": r"/api/datasets/[^/]+/[^/]+",
    "batch": rf"/{_REPO}\.git/info/lfs/objects/batch",
    "upload": r"/upload/(?P<oid>\w+)",
}
_LARGE = (".safetensors", ".bin", ".pt", ".pth")


@dataclass
class Commit:
    branch: str
    message: str
    files: dict[str, bytes]  # the whole branch afterwards


class StandInHub:
    def __init__(self):
        self.repos = {}  # id -> branch -> path -> content
        self.private = {}
        self.commits = []
        self.received = b""
        self.failures = {}  # route -> the statuses of its next answers
        self.failure_headers = {}
        self.commits_may_pass = threading.Event()
        self.commits_may_pass.set()
        self.commit_arrived = threading.Event()
        self._large_files = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.commits_may_pass.set()
        self._server.shutdown()
        self._server.server_close()

    def download(self, repo, folder: Path, branch="main"):
        for name, content in self.repos[repo][branch].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def answer(self, path, token, body):
        self.received += body
        found = [(name, match) for name, pattern in _ROUTES.items() if (match := re.fullmatch(pattern, path))]
        if not found:
            return 404, {"error": "No such route"}
        route, match = found[0]
        parts = {key: unquote(value) for key, value in match.groupdict().items()}
        if self.failures.get(route):
            return self.failures[route].pop(0), None
        if route != "upload" and token not in (TOKEN, READ_ONLY_TOKEN):
            return 401, {"error": f"Invalid token {token}"}
        if token == READ_ONLY_TOKEN and route not in ("info", "validate"):
            return 403, {"error": "You have read access only"}
        if "repo" in parts and parts["repo"] not in self.repos:
            return 404, {"error": "Repository not found"}
        if route in ("preupload", "commit") and parts["branch"] not in self.repos[parts["repo"]]:
            return 404, {"error": "Revision not found"}
        return getattr(self, f"_{route}")(body, **parts)

    def _create(self, body):
        request = json.loads(body)
        repo = f"{request['organization'] or USER}/{request['name']}"
        if repo in self.repos:
            return 409, {"url": f"{self.url}/{repo}"}
        self.repos[repo] = {"main": {}}
        self.private[repo] = request.get("visibility") == "private"
        return 200, {"url": f"{self.url}/{repo}"}

    def _validate(self, body, repo=None):
        return 200, {}

    _auth_check = _validate

    def _info(self, body, repo):
        return 200, {"id": repo}

    def _dataset(self, body):
        return 200, {"id": "org/set"}

    def _branch(self, body, repo, branch):
        if branch in self.repos[repo]:
            return 409, {"error": "Reference already exists"}
        self.repos[repo][branch] = dict(self.repos[repo]["main"])
        return 200, {}

    def _preupload(self, body, repo, branch):
        modes = {
            file["path"]: "lfs" if file["path"].endswith(_LARGE) else "regular" for file in json.loads(body)["files"]
        }
        return 200, {
            "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
        }

    def _batch(self, body, repo):
        objects = json.loads(body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.url}/upload/{entry['oid']}"}}
        return 200, {"objects": objects}

    def _upload(self, body, oid):
        self._large_files[oid] = body
        return 200, {}

    def _commit(self, body, repo, branch):
        self.commit_arrived.set()
        self.commits_may_pass.wait()
        header, *changes = map(json.loads, body.splitlines())
        files = self.repos[repo][branch]
        for change in changes:
            value = change["value"]
            if change["key"] == "deletedFile":
                del files[value["path"]]
            elif change["key"] == "lfsFile":
                files[value["path"]] = self._large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        self.commits.append(Commit(branch, header["value"]["summary"], dict(files)))
        oid = f"{len(self.commits):040x}"
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{oid}", "commitOid": oid}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.hub.answer(urlsplit(self.path).path, token, body)
        content = b"<html>An error page</html>" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if answer is None else "application/json")
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.hub.failure_headers.items() if answer is None else ():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *args):
        pass
