"""A stand-in Hugging Face hub on loopback, enough for the real clients to download and upload."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

USER = "tester"
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/([^/]+)(?:/[^/]+/?(.*))?)?")
_FILE = re.compile(r"/([^/]+(?:/[^/]+)?)/(resolve)/[^/]+/(.+)")


def _sha(data):
    return hashlib.sha1(data).hexdigest()


def _error(status, code, message):
    return status, {"error": message}, {"X-Error-Code": code, "X-Error-Message": message}


class Hub:
    """`repos` maps an id to {path: bytes}, `private` an id to a bool; `requests` lists (method, path).

    Every revision names a repo's current files.
    """

    def __init__(self):
        self.repos, self.private, self.requests = {}, {}, []
        self._gated = set()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def env(self, scratch_home):
        """The environment for a subprocess that knows only this hub and a cache under `scratch_home`."""
        inherited = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_CACHE", "TRANSFORMERS_OFFLINE")
        return {name: value for name, value in os.environ.items() if not name.startswith(inherited)} | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(scratch_home),
            "HF_TOKEN": "hf_fake",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    def add(self, repo_id, folder):
        """Serve the files now in `folder` as `repo_id`."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        self.repos[repo_id] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.private.setdefault(repo_id, False)

    def gate(self, repo_id):
        """Refuse the repo's files, but not its listing, as for a user who has not accepted its licence."""
        self.repos.setdefault(repo_id, {})
        self._gated.add(repo_id)

    def _head(self, repo_id):
        return _sha(repr([(path, _sha(data)) for path, data in sorted(self.repos[repo_id].items())]).encode())

    def _answer(self, target, body):
        """Return (status, bytes or a JSON value, headers)."""
        url = urlsplit(target)
        if url.path == "/api/whoami-v2":
            return 200, {"type": "user", "name": USER, "orgs": []}, {}
        if url.path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}, {}
        if url.path == "/api/repos/create":
            return self._create(json.loads(body))
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not match:
            return 404, {"error": f"The stand-in hub has no {url.path}"}, {}
        repo_id, action, path = (unquote(part or "") for part in match.groups())
        if repo_id not in self.repos:
            return _error(404, "RepoNotFound", "Repository not found")
        if action in ("", "revision"):
            return 200, self._info(repo_id), {}
        if action == "tree":
            return self._tree(repo_id, path, parse_qs(url.query.lower()).get("recursive") == ["true"])
        if repo_id in self._gated:
            message = f"Access to model {repo_id} is restricted and you are not in the authorized list."
            return _error(403, "GatedRepo", message)
        if action == "resolve":
            return self._download(repo_id, path)
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]}, {}
        if action == "commit":
            return self._commit(repo_id, body)
        if action in ("commits", "discussions"):
            return 200, [] if action == "commits" else {"discussions": [], "count": 0, "start": 0}, {}
        return 404, {"error": f"The stand-in hub has no {url.path}"}, {}

    def _create(self, request):
        repo_id = f"{request.get('organization') or USER}/{request['name']}"
        reply = {"url": f"{self.url}/{repo_id}", "name": repo_id}
        if repo_id in self.repos:
            return 409, reply | {"error": "You already created this model repo"}, {}
        self.repos[repo_id] = {}
        self.private[repo_id] = bool(request.get("private")) or request.get("visibility") == "private"
        return 200, reply, {}

    def _info(self, repo_id):
        return {
            "id": repo_id,
            "sha": self._head(repo_id),
            "private": self.private.get(repo_id, False),
            "gated": "manual" if repo_id in self._gated else False,
            "tags": [],
            "siblings": [{"rfilename": p, "size": len(data)} for p, data in self.repos[repo_id].items()],
        }

    def _tree(self, repo_id, folder, recursive):
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for path, data in self.repos[repo_id].items():
            if path.startswith(prefix):
                first, nested, _ = path.removeprefix(prefix).partition("/")
                if nested:
                    entries[prefix + first] = {"type": "directory", "oid": _sha(first.encode())}
                if recursive or not nested:
                    entries[path] = {"type": "file", "oid": _sha(data), "size": len(data)}
        if folder and not entries:
            return _error(404, "EntryNotFound", "Entry not found")
        return 200, [{"path": path, **entry} for path, entry in entries.items()], {}

    def _download(self, repo_id, path):
        commit = {"X-Repo-Commit": self._head(repo_id)}
        if path not in self.repos[repo_id]:
            status, reply, headers = _error(404, "EntryNotFound", "Entry not found")
            return status, reply, headers | commit
        data = self.repos[repo_id][path]
        return 200, data, commit | {"ETag": f'"{_sha(data)}"'}

    def _commit(self, repo_id, body):
        files = self.repos[repo_id]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "deletedFile":
                files.pop(value["path"], None)
        head = self._head(repo_id)
        return 200, {"commitOid": head, "commitUrl": f"{self.url}/{repo_id}/commit/{head}"}, {}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        hub = self.server.hub
        hub.requests.append((self.command, unquote(urlsplit(self.path).path)))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply, headers = hub._answer(self.path, body)
        if not isinstance(reply, bytes):
            reply, headers = json.dumps(reply).encode(), headers | {"Content-Type": "application/json"}
        elif span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, size = int(span[1]), len(reply)
            status, reply = 206, reply[start : int(span[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(reply) - 1}/{size}"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(reply)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = _serve

    def log_message(self, *args):
        pass
