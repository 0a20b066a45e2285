"""The `demo` command."""

import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from nbt import NbtError

from .options import Detector, Device, Model, print_message
from .signals import handle_termination_signals

_REQUIRED_PACKAGES = ("gradio", "starlette", "cachetools")


def run_demo(
    port: Annotated[
        int | None, Option("--port", min=1, max=65535, help="Default: the first free port from 7860.")
    ] = None,
    model: Model = "default",
    comparison_model: Annotated[
        str | None, Option("--compare", metavar="FILE", help="A second model, shown side by side.")
    ] = None,
    detector: Detector = None,
    host: Annotated[
        str, Option("--host", help="The address to listen on. Any but loopback admits other machines.")
    ] = "127.0.0.1",
    device: Device = "auto",
) -> None:
    """Serve a web page that shows and steers the grounding."""
    for package in _REQUIRED_PACKAGES:
        if find_spec(package) is None:
            raise NbtError(f"the demo needs the package {package}; in a clone of nbt, run: pip install '.[demo]'")

    from nbt.captioner import Captioner

    from ..demo.server import serve_demo
    from ..service import CaptionService

    service = CaptionService(Captioner.load(model, device=device, detector=detector), comparison_model)
    service.warm_up()
    with handle_termination_signals(), serve_demo(service, host, port) as url, suppress(KeyboardInterrupt):
        print_message(f"The demo is at {url} until you press Ctrl-C")
        while True:
            time.sleep(1)
