"""Limits on uploads. Gradio limits each file's size, but neither their number nor their sum."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 1536 * 1024**2
MAX_STORED_BYTES = 16 * 1024**3
MAX_EVENT_BYTES = 8 * 1024**2


class Rejection(NamedTuple):
    message: str
    status: HTTPStatus


TOO_LARGE = Rejection(
    f"That was not uploaded: an upload may have at most {MAX_UPLOAD_BYTES / 1024**3:g} GiB.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
)
QUOTA_EXCEEDED = Rejection(
    "The server has no room for more uploads just now. Try again later.", HTTPStatus.INSUFFICIENT_STORAGE
)


@dataclass(frozen=True)
class StorageQuota:
    """`cache_directory` is Gradio's, and `count_session_bytes` returns the size of the pages' uploads."""

    cache_directory: Path
    count_session_bytes: Callable[[], int]

    def check_size(self, size_bytes: int) -> Rejection | None:
        """Return why an upload of `size_bytes` cannot be stored, or None if it can."""
        if size_bytes > MAX_UPLOAD_BYTES:
            return TOO_LARGE
        used_bytes = self.count_session_bytes()
        for path in self.cache_directory.glob("*/*"):
            with suppress(FileNotFoundError):
                used_bytes += path.stat().st_size
        free_bytes = min(MAX_STORED_BYTES - used_bytes, shutil.disk_usage(self.cache_directory).free // 2)
        return QUOTA_EXCEEDED if size_bytes > free_bytes else None


class SafetyMiddleware:
    """Rejects a request by its stated length before reading it, and keeps served files out of the browser's cache."""

    def __init__(self, app: ASGIApp, quota: StorageQuota) -> None:
        self.app, self.quota = app, quota

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_caching(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        if scope["type"] == "http" and scope["method"] == "POST" and (rejection := self._check_length(scope)):
            await PlainTextResponse(*rejection)(scope, receive, send)
        else:
            await self.app(scope, receive, send_without_caching if "/file=" in scope.get("path", "") else send)

    def _check_length(self, scope: Scope) -> Rejection | None:
        headers = Headers(scope=scope)
        if "transfer-encoding" in headers and "content-length" not in headers:
            return Rejection("The request must state its length.", HTTPStatus.LENGTH_REQUIRED)
        length = int(headers.get("content-length", 0))
        if scope["path"].endswith("/upload"):
            return self.quota.check_size(length)
        return TOO_LARGE if length > MAX_EVENT_BYTES else None
