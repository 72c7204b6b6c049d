"""The sessions of all pages, and their expiry. Exactly one page owns a session, by a random key that it creates."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from covidapp.errors import ScanError
from covidapp.ui.state.analyses import AnalysisCache
from covidapp.ui.state.session import Notice, Session

IDLE_TIMEOUT_SECONDS = 55 * 60
EXPIRY_WARNING_SECONDS = 5 * 60
# After the page has closed. A reload is back well within it.
GRACE_PERIOD_SECONDS = 30
MAX_UPLOADS = 500
MAX_SESSIONS = 4 * MAX_UPLOADS
EXPIRED_MESSAGE = (
    f"The upload and its results were deleted, after {IDLE_TIMEOUT_SECONDS // 60} minutes without any action."
)
CLOSED_MESSAGE = (
    f"Your upload and its results were deleted, since the page was closed for over {GRACE_PERIOD_SECONDS} seconds "
    "or the server was restarted."
)
UNKNOWN_KEY_MESSAGE = "This page's session has ended, or has moved to another tab. Upload the scan again."
BUSY_MESSAGE = "The server has too many users just now. Try again later."
DUPLICATE_MESSAGE = "The result stays in the tab that it is open in. This tab starts empty."

SessionKey = Annotated[str, Field(min_length=32, max_length=64)]


class ConnectionRequest(BaseModel):
    """Sent by a page as it loads.

    Attributes
    ----------
    previous_keys
        The keys that this browser tab has used. A duplicated tab inherits them.
    was_closed, had_upload
        Whether the last page with those keys was unloaded, and whether it had an upload.
    """

    key: SessionKey
    previous_keys: Annotated[Sequence[SessionKey], Field(max_length=8)]
    was_closed: bool
    had_upload: bool
    browser_id: SessionKey


class SessionStore:
    """`initialize_session` is called with each new session."""

    def __init__(self, cache: AnalysisCache, initialize_session: Callable[[Session], None] | None = None) -> None:
        self.cache, self._initialize_session = cache, initialize_session
        self._sessions: dict[str, Session] = {}
        self._lock = threading.RLock()

    def connect_page(self, request: ConnectionRequest, username: str | None, connection_id: str | None) -> Session:
        """Give a page the session of its previous keys, unless another open page or another user owns that."""
        with self._lock:
            if request.key in self._sessions:
                return self._sessions[request.key]
            previous_key = next((key for key in request.previous_keys if key in self._sessions), "")
            previous = self._sessions.get(previous_key)
            if previous is None or previous.username != username or previous.is_logged_out:
                session = self._add_session(request.key, CLOSED_MESSAGE if request.had_upload and not previous else "")
            elif previous.connection_id and not request.was_closed:
                session = self._add_session(request.key, DUPLICATE_MESSAGE if previous.upload else "")
            else:
                session = self._sessions[request.key] = self._sessions.pop(previous_key)
        with session.lock:
            session.browser_id, session.username, session.connection_id = request.browser_id, username, connection_id
            session.closed_at, session.last_edit_number, session.last_action_at = None, 0, time.time()
            session.tab_to_restore, session.tab = session.tab_to_restore or session.tab, ""
            session.dismiss_confirmation()
            if session.transfer:
                session.cancel_transfer(Notice("The upload was interrupted. Choose the files again.", is_error=True))
        return session

    def disconnect_page(self, connection_id: str | None) -> None:
        """Note a lost connection. It deletes nothing, and lets a reload after a browser crash resume the session."""
        for session in self.list_sessions():
            if session.connection_id == connection_id:
                session.connection_id = None

    def find_session(self, key: str) -> Session | None:
        return self._sessions.get(key)

    def get_session(self, key: str) -> Session:
        """Return the session of `key`, or a new one with a notice if it has ended."""
        with self._lock:
            return self._sessions.get(key) or self._add_session(key, UNKNOWN_KEY_MESSAGE)

    def list_sessions(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    def check_capacity(self, session: Session) -> None:
        """Raise `ScanError` if `session` would exceed `MAX_UPLOADS` by starting an upload."""
        if session.upload is None and sum(bool(other.upload) for other in self.list_sessions()) >= MAX_UPLOADS:
            raise ScanError(BUSY_MESSAGE)

    def count_stored_bytes(self) -> int:
        """Return the size of the files that have arrived. Those that are only announced do not count."""
        files = [(session.upload, session.transfer) for session in self.list_sessions()]
        return sum(upload.stored_bytes for upload, _ in files if upload) + sum(
            transfer.received_bytes for _, transfer in files if transfer
        )

    def delete_expired(self, now: float) -> None:
        with self._lock:
            sessions = dict(self._sessions)
        for key, session in sessions.items():
            # A locked session is in use.
            if not session.lock.acquire(blocking=False):
                continue
            try:
                if session.closed_at is not None and now > session.closed_at + GRACE_PERIOD_SECONDS:
                    with self._lock:
                        is_reconnected = self._sessions.pop(key, None) is None
                    if not is_reconnected:
                        session.delete_upload()
                elif compute_remaining_seconds(session, now) <= 0:
                    session.delete_upload(Notice(EXPIRED_MESSAGE))
            finally:
                session.lock.release()

    def _add_session(self, key: str, message: str) -> Session:
        """A session with an upload is never evicted."""
        if len(self._sessions) >= MAX_SESSIONS:
            empty_key = next((key for key, session in self._sessions.items() if session.upload is None), None)
            if empty_key is None:
                raise ScanError(BUSY_MESSAGE)
            del self._sessions[empty_key]
        session = self._sessions[key] = Session(self.cache, notices=[Notice(message)] if message else [])
        if self._initialize_session:
            with session.lock:
                self._initialize_session(session)
        return session


def compute_remaining_seconds(session: Session, now: float) -> float:
    """Return the time until the upload of `session` expires."""
    if session.upload is None or session.upload.is_stored:
        return math.inf
    return session.last_action_at + IDLE_TIMEOUT_SECONDS - now
