"""The demo's server, isolated from the environment variables that configure Gradio."""

import ipaddress
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from nbt import NbtError
from nbt.io.hub import limit_hub_timeouts

from ..service import CaptionService
from .routes import MAX_UPLOAD_MB, build_routes

if TYPE_CHECKING:
    import gradio as gr

# GRADIO_* variables enable code-editing routes, hot reloading, extra file servers, more served paths and more.
# SPACE_* variables make Gradio act as on Hugging Face Spaces, where it also reloads code.
_GRADIO_VARIABLE_PREFIXES = ("GRADIO_", "SPACE_")


@contextmanager
def serve_demo(service: CaptionService, host: str = "127.0.0.1", port: int | None = None) -> Iterator[str]:
    """Run the demo in a background thread and yield its URL.

    Args:
        service: computes the captions.
        host: a host name, or an IPv4 or IPv6 address.
        port: by default the first free port from 7860.

    Uploads and downloads are stored in a private temporary directory, which is deleted on exit.
    """
    limit_hub_timeouts()  # Gradio imports huggingface_hub, which fails on an invalid timeout variable.
    with (
        tempfile.TemporaryDirectory(prefix="nbt-demo-") as cache_directory,
        _override_environment(_build_gradio_environment(cache_directory)),
    ):
        from .page import build_page  # Gradio reads some of its variables on import.

        results_directory = Path(cache_directory) / "results"
        page = build_page(service, results_directory)
        try:
            yield _launch_page(page, service, results_directory, _format_host(host), port)
        finally:
            page.close(verbose=False)


def _launch_page(
    page: "gr.Blocks", service: CaptionService, results_directory: Path, host: str, port: int | None
) -> str:
    """Start the server and return its URL. An IPv6 `host` is in brackets."""
    from gradio.themes import Base

    from .page import read_asset
    from .privacy import AccessControlMiddleware

    allowed_hosts = [host, "localhost"] if _is_loopback(host) else ["*"]  # Prevents DNS rebinding.
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts),
        Middleware(AccessControlMiddleware, results_directory=results_directory),
    ]
    try:
        with _override_environment({"no_proxy": "*"}):  # Gradio sends requests to itself while it starts.
            _, url, _ = page.launch(
                server_name=host,
                server_port=port,
                share=False,
                enable_monitoring=False,
                run_history=False,
                ssr_mode=False,
                mcp_server=False,
                max_file_size=f"{MAX_UPLOAD_MB}mb",
                footer_links=["api"],
                theme=Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
                css=read_asset("editor.css"),
                app_kwargs={"routes": build_routes(service), "middleware": middleware},
                prevent_thread_lock=True,
                quiet=True,
            )
    except OSError as error:
        raise NbtError(f"cannot listen on {host}, port {port or 7860}; choose another --port or --host") from error
    return url


def _build_gradio_environment(cache_directory: str) -> dict[str, str | None]:
    """Return overrides that unset all of Gradio's variables, except two that nbt sets."""
    overrides: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_GRADIO_VARIABLE_PREFIXES)}
    overrides["GRADIO_TEMP_DIR"] = cache_directory
    overrides["GRADIO_ANALYTICS_ENABLED"] = "False"
    return overrides


@contextmanager
def _override_environment(overrides: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the duration of the block. A value of None unsets the variable."""
    original_values = {name: os.environ.get(name) for name in overrides}
    _update_environment(overrides)
    try:
        yield
    finally:
        _update_environment(original_values)


def _update_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _format_host(host: str) -> str:
    """Return `host` as it appears in a URL: an IPv6 address is compressed and enclosed in brackets."""
    try:
        return f"[{ipaddress.IPv6Address(host.strip('[]'))}]"
    except ValueError:
        return host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
