"""Authentication, authorisation, cross-origin protection and security headers for every HTTP request."""

import asyncio
import base64
import hmac
import logging
import re
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cxrd.config.http import ANONYMOUS_USER_NAME, HttpConfig, Permission, User, is_loopback
from cxrd.intake.stow_rs.routes import is_stow_rs_path
from cxrd.storage.database.audit_log import Actor
from cxrd.web.connection_limits import LimitedListenSocket
from cxrd.web.errors import build_error_response

_log = logging.getLogger(__name__)

_FAILED_LOGIN_DELAY_S = 1.0
_CHALLENGE_HEADERS = {"WWW-Authenticate": 'Basic realm="cxrd", charset="UTF-8"'}
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With `no-referrer`, the console's own forms would send `Origin: null`.
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_USER_NAVIGATION_HEADERS = {"sec-fetch-mode": "navigate", "sec-fetch-dest": "document", "sec-fetch-user": "?1"}
# These paths need no stored patient data, and only they may be requested anonymously. None allows every user.
_PERMISSION_BY_PATH: dict[str, Permission | None] = {
    "/healthz": None,
    "/openapi.json": None,
    "/metrics": "metrics",
    "/v1/draft": "draft",
}


class SecurityMiddleware:
    """Authorises each request, and stores its Actor in `scope["user"]` and any authenticated User in `scope["auth"]`.

    It also converts any exception into an error response, and adds the security headers to every response.
    """

    def __init__(self, app: ASGIApp, config: HttpConfig, listen_socket: LimitedListenSocket) -> None:
        self._app = app
        self._config = config
        self._users_by_name = {user.name: user for user in config.users}
        self._listen_socket = listen_socket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_response_started = False

        async def send_with_security_headers(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        try:
            user = scope["auth"] = await self._authorise_request(scope)
            scope["user"] = Actor(user.name if user else ANONYMOUS_USER_NAME, scope["client"][0])
            await self._listen_socket.run_request(self._app, scope, receive, send_with_security_headers)
        except Exception as error:
            response = build_error_response(error)  # This logs an unexpected error, even if no response can be sent.
            if not has_response_started:
                await response(scope, receive, send_with_security_headers)

    async def _authorise_request(self, scope: Scope) -> User | None:
        """Return the request's user, or None if it is anonymous. Raise HTTPException with status 401 or 403."""
        headers = Headers(scope=scope)
        address, _ = scope["client"]
        if _is_forbidden_cross_origin(scope["method"], headers):
            raise _reject_request(address, 403, "another web page made this request; open cxrd's address directly")
        if not self._users_by_name or "authorization" not in headers:
            self._check_anonymous_request(scope["path"], headers, address)
            return None

        user = await self._authenticate_user(headers, address)
        permission = _get_required_permission(scope["path"])
        if permission and permission not in user.may:
            reason = f"this request needs `{permission}` in the user's `may`"
            raise _reject_request(Actor(user.name, address), 403, reason)
        return user

    def _check_anonymous_request(self, path: str, headers: Headers, address: str) -> None:
        # This stops DNS rebinding. A user's request needs no such check: a browser sends the rebound name no password.
        has_loopback_host = _is_loopback_host_header(headers.get("host", ""))
        if not has_loopback_host and not self._users_by_name:
            raise _reject_request(address, 403, "the Host header is not loopback; use 127.0.0.1, or add [[http.users]]")
        if not (has_loopback_host and self._config.is_anonymous_allowed and path in _PERMISSION_BY_PATH):
            raise make_credentials_error(self._config, address)

    async def _authenticate_user(self, headers: Headers, address: str) -> User:
        user = self._verify_credentials(headers["authorization"])
        if user is None:
            error = _reject_request(address, 401, "the name or password is wrong; `cxrd user` creates a new password")
            await asyncio.sleep(_FAILED_LOGIN_DELAY_S)
            raise error
        return user

    def _verify_credentials(self, authorization_header: str) -> User | None:
        scheme, _, encoded_credentials = authorization_header.partition(" ")
        with suppress(ValueError):
            name, _, password = base64.b64decode(encoded_credentials).decode().partition(":")
            digest = User.hash_password(password)
            user = self._users_by_name.get(name)
            if scheme.lower() == "basic" and user and hmac.compare_digest(digest, user.digest):
                return user
        return None


def make_credentials_error(config: HttpConfig, address: str | None) -> HTTPException:
    """Return the exception for an anonymous request that needs a user."""
    if not config.users:  # A challenge would make a browser ask for a password that does not exist.
        reason = "patient data needs a user; append the output of `cxrd user NAME` to the configuration, and restart"
        return _reject_request(Actor(ANONYMOUS_USER_NAME, address), 403, reason)
    # Not logged, because a browser's first request never has credentials.
    return HTTPException(401, "this request needs the name and password of one of [[http.users]]", _CHALLENGE_HEADERS)


def _get_required_permission(path: str) -> Permission | None:
    if is_stow_rs_path(path):
        return "store"
    return _PERMISSION_BY_PATH.get(path, "review")


def _is_loopback_host_header(host_header: str) -> bool:
    host = re.sub(r":\d+$", "", host_header).strip("[]")
    return is_loopback(host.lower())


def _is_forbidden_cross_origin(method: str, headers: Headers) -> bool:
    """Decide from `Sec-Fetch-Site` or else `Origin`, which no page can forge. Another port is another origin."""
    fetch_site = headers.get("sec-fetch-site")
    if fetch_site is None:
        if "origin" not in headers:
            return False
        _, _, origin_host = headers["origin"].partition("://")
        return origin_host != headers.get("host")
    if fetch_site in ("same-origin", "none"):
        return False
    # A user may follow a link, for example from a RIS worklist: the linking page cannot read or script the new one.
    is_user_navigation = all(headers.get(name) == value for name, value in _USER_NAVIGATION_HEADERS.items())
    return not (method == "GET" and is_user_navigation)


def _reject_request(client: Actor | str, status_code: int, reason: str) -> HTTPException:
    """Log the rejection, and return the exception to raise."""
    _log.warning("refused an HTTP request from %s: %s", client, reason)
    return HTTPException(status_code, reason, _CHALLENGE_HEADERS if status_code == 401 else None)
