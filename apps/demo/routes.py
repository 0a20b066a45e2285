"""The HTTP routes that the page's editor calls: open an image, steer its caption, and fetch an example."""

from collections.abc import Callable
from http import HTTPStatus
from importlib.resources import files
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Route

from nbt import NbtError

from ..service import CaptionService, SteeringRequest

MAX_UPLOAD_MB = 50
EXAMPLE_PATHS = {
    path.name.removesuffix(".jpg"): str(path)
    for path in files("nbt_apps.examples").iterdir()
    if path.name.endswith(".jpg")
}


def build_routes(service: CaptionService) -> list[BaseRoute]:
    async def open_image(request: Request) -> Response:
        neutral = "neutral" in request.query_params
        return await _handle_request(request, lambda body: service.open_image(body, neutral))

    async def steer_caption(request: Request) -> Response:
        return await _handle_request(
            request, lambda body: service.steer_caption(SteeringRequest.model_validate_json(body))
        )

    async def get_example(request: Request) -> Response:
        path = EXAMPLE_PATHS.get(request.path_params["name"])
        return FileResponse(path) if path else Response(status_code=HTTPStatus.NOT_FOUND)

    return [
        Route("/nbt/open", open_image, methods=["POST"]),
        Route("/nbt/steer", steer_caption, methods=["POST"]),
        Route("/nbt/examples/{name}", get_example),
    ]


async def _handle_request(request: Request, handler: Callable[[bytes], dict[str, Any]]) -> Response:
    """Respond with the JSON result of `handler(body)`. The body stays in memory, so an image never reaches the disk."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_UPLOAD_MB * 2**20:
            message = f"the file is larger than {MAX_UPLOAD_MB} MB; choose a smaller one"
            return JSONResponse({"error": message}, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    try:
        return JSONResponse(await run_in_threadpool(handler, bytes(body)))
    except NbtError as error:
        return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        return JSONResponse({"error": message}, HTTPStatus.BAD_REQUEST)
