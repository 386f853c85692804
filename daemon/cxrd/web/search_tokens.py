"""Opaque tokens that replace search text in URLs, which a browser's history and a proxy's log would keep."""

import hmac
import secrets
import threading

MAX_TOKEN_COUNT = 10_000


class SearchTokenStore:
    """Holds the most recently used texts, in memory only."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes()
        self._text_by_token: dict[str, str] = {}
        self._lock = threading.Lock()

    def issue_token(self, text: str) -> str:
        token = hmac.digest(self._key, ascii(text).encode(), "sha256")[:8].hex()
        with self._lock:
            self._text_by_token.pop(token, None)
            self._text_by_token[token] = text
            if len(self._text_by_token) > MAX_TOKEN_COUNT:
                del self._text_by_token[next(iter(self._text_by_token))]
        return token

    def find_text(self, token: str) -> str | None:
        with self._lock:
            return self._text_by_token.get(token)
