"""Access control: the page loads nothing from other hosts, and the server neither serves uploads nor fetches URLs."""

import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'; frame-ancestors 'self'"
)
_RESTRICTED_ROUTES = re.compile(r"/gradio_api/(file[=/]|proxy=|deep_link|process_recording)")
_DOWNLOAD_ROUTE = "/gradio_api/file="


class AccessControlMiddleware:
    """Rejects cross-site requests, and requests for any file outside `results_directory`.

    It also adds a content security policy to every response.
    """

    def __init__(self, app: ASGIApp, results_directory: Path) -> None:
        self._app = app
        self._results_directory = results_directory.resolve()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
            await send(message)

        if scope["type"] == "http" and (_is_cross_site(scope) or self._is_restricted(scope["path"])):
            await Response(status_code=HTTPStatus.FORBIDDEN)(scope, receive, send)
        else:
            await self._app(scope, receive, send_with_policy)

    def _is_restricted(self, route: str) -> bool:
        if route.startswith(_DOWNLOAD_ROUTE):
            file_path = Path(route.removeprefix(_DOWNLOAD_ROUTE)).resolve()
            return self._results_directory not in file_path.parents
        return _RESTRICTED_ROUTES.match(route) is not None


def reject_urls(component: gr.File) -> gr.File:
    """Make `component` accept uploads only. Gradio would download a URL that a client sends in place of a file."""
    move_to_cache = component.async_move_resource_to_block_cache

    async def move_upload_to_cache(path: Any) -> str | None:
        if re.match(r"https?://", str(path), re.IGNORECASE):
            raise gr.Error("The demo fetches no URL; upload the image.", print_exception=False)
        return await move_to_cache(path)

    component.async_move_resource_to_block_cache = move_upload_to_cache  # type: ignore[method-assign, assignment]
    return component


def _is_cross_site(scope: Scope) -> bool:
    """Return whether a browser sent the request for another site's page, other than by following a link.

    Gradio's CORS check does not recognize ::1 as a local address, and allows every origin there.
    """
    headers = Headers(scope=scope)
    is_link = scope["method"] == "GET" and headers.get("sec-fetch-mode") == "navigate"
    return headers.get("sec-fetch-site") == "cross-site" and not is_link
