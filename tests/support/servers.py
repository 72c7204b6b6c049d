"""Loopback servers for tests: a mock of the Hugging Face Hub, and a TCP proxy that injects network faults."""

import base64
import hashlib
import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NOT_FOUND_RESPONSE = (
    b"HTTP/1.1 404 Not Found\r\nContent-Type: text/html\r\nContent-Length: 38\r\nConnection: close\r\n\r\n"
    b"<html>No interface is running.</html>\n"
)


@contextmanager
def run_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_mock_hub():
    with run_server(_MockHubHandler) as server:
        server.repos, server.settings = {}, {}
        yield server


def _compute_commit_hash(files):
    return hashlib.sha1(repr(sorted((name, hash(content)) for name, content in files.items())).encode()).hexdigest()


class _MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send_reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/(?:model|space)s)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in self.server.repos:
            return self._send_reply({}, 404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = match.groups()
        files = self.server.repos[repo]
        commit = _compute_commit_hash(files)
        if revision not in (None, "main", commit):
            return self._send_reply({}, 404, X_Error_Code="RevisionNotFound")
        if action == "resolve":
            return self._send_reply(
                files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=commit
            )
        if action == "tree":
            return self._send_reply(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in files.items()
                ]
            )
        return self._send_reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        parts = urlsplit(self.path).path.split("/")[2:]
        if parts == ["validate-yaml"]:
            return self._send_reply({})
        if self.headers["Authorization"] != "Bearer hf_mock":
            return self._send_reply({"error": "Invalid token"}, 401)
        if parts == ["repos", "create"]:
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            is_cpu_space = request.get("type") == "space" and request.get("hardware") != "zero-a10g"
            if request["organization"] == "free-account" and is_cpu_space:
                return self._send_reply({"error": "A subscription is required"}, 402)
            self.server.repos.setdefault(repo, {})
            self.server.settings.setdefault(repo, request)
            return self._send_reply({"url": f"{self.server.url}/{'spaces/' * (request.get('type') == 'space')}{repo}"})
        repo, action = "/".join(parts[1:3]), parts[3]
        if action == "hardware":
            self.server.settings[repo] |= json.loads(body)
            return self._send_reply({"stage": "BUILDING"})
        if action == "preupload":
            return self._send_reply(
                {
                    "files": [
                        {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for file in json.loads(body)["files"]
                    ]
                }
            )
        files = self.server.repos[repo]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return self._send_reply(
            {
                "commitOid": _compute_commit_hash(files),
                "commitUrl": f"{self.server.url}/{repo}/commit/{_compute_commit_hash(files)}",
            }
        )


class Proxy:
    """A TCP proxy to a loopback port, which can drop connections, limit bandwidth and serve below a path `prefix`."""

    def __init__(self, port, *, prefix=""):
        self.port, self.prefix, self.bytes_per_second = port, prefix, None
        self.is_disconnected, self._answers_not_found, self._sockets = False, False, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}{prefix}/"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def disconnect(self, *, answer_not_found=False):
        """With `answer_not_found`, respond with status 404 and HTML, as Gradio's share relay does without a tunnel."""
        self.is_disconnected, self._answers_not_found = True, answer_not_found
        while self._sockets:
            _close_socket(self._sockets.pop())

    def reconnect(self):
        self.is_disconnected = False

    def close(self):
        self.disconnect()
        _close_socket(self._listener)

    def _accept_connections(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if self.is_disconnected:
                    handle_client = _send_not_found if self._answers_not_found else _close_socket
                    threading.Thread(target=handle_client, args=(client,), daemon=True).start()
                    continue
                server = socket.create_connection(("127.0.0.1", self.port))
                self._sockets += [client, server]
                for relay_arguments in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._relay_data, args=relay_arguments, daemon=True).start()

    def _relay_data(self, source, target, is_upstream):
        """Copy `source` to `target`. Only upstream data is throttled, as on an asymmetric connection."""
        with suppress(OSError):
            while data := source.recv(16384):
                if is_upstream and self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
                if is_upstream and (request := re.match(rb"(GET|POST|HEAD) (/\S*)", data)):
                    if not request[2].startswith(f"{self.prefix}/".encode()):
                        source.sendall(NOT_FOUND_RESPONSE)
                        break
                    data = data.replace(self.prefix.encode(), b"", 1)
                target.sendall(data)
        _close_socket(target)


def _send_not_found(connection):
    """Read until the client closes, since closing with unread data would reset the connection."""
    with suppress(OSError):
        connection.recv(16384)
        connection.sendall(NOT_FOUND_RESPONSE)
        while connection.recv(16384):
            pass
    _close_socket(connection)


def _close_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
