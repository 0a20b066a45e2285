"""Demo latency on loopback: the requests that its page sends, and its `/caption` API."""

import re
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image

from .measure import NBT_EXECUTABLE, Measurements, Workload, measure_median_ms, measure_ms

_CLIENT_COUNT = 8
_UPLOAD_COUNT = 20
_API_CALL_COUNT = 10
_BASE_WIDTH = 640  # Client i sends an image of width _BASE_WIDTH + i, which identifies its response.


def measure_demo(workload: Workload) -> Measurements:
    """Start `nbt demo`, measure its request latencies, and stop it."""
    command = [NBT_EXECUTABLE, "demo", "--device", workload.device]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = read_server_url(server.stderr or ())
            return _measure_page_requests(url, workload) | _measure_api_calls(url, workload)
        finally:
            server.terminate()


def read_server_url(stderr_lines: Iterable[str]) -> str:
    """Read the demo's `stderr_lines` up to its startup message, and return the URL in that message."""
    output = []
    for line in stderr_lines:
        match = re.search(r"The demo is at (http\S+)", line)
        if match:
            return match[1]
        output.append(line)
    raise RuntimeError(f"nbt demo exited before it printed its URL; its output was:\n{''.join(output)}")


def _measure_page_requests(url: str, workload: Workload) -> Measurements:
    import httpx

    image_paths = workload.image_paths[:_UPLOAD_COUNT]
    with httpx.Client(base_url=url, timeout=60) as client:

        def upload_image(path: str) -> Any:
            return client.post("nbt/open", content=Path(path).read_bytes()).raise_for_status().json()

        def send_steering_request(request: dict[str, Any]) -> None:
            client.post("nbt/steer", json=request).raise_for_status()

        # These untimed uploads also warm up the server.
        responses = [response for response in map(upload_image, image_paths) if response["result"]["regions"]]
        mention_requests = []
        box_requests = []
        for index, response in enumerate(responses):
            last_region_number = len(response["result"]["regions"])
            mention_requests.append({"token": response["token"], "mention": [last_region_number]})
            box = {"label": f"gizmo {index}", "box": [9, 9, 99, 99]}  # A new label each time, to be embedded anew.
            box_requests.append({"token": response["token"], "boxes": [box]})

        return {
            "upload, ms": measure_median_ms(upload_image, image_paths),
            "12 megapixels, ms": measure_median_ms(upload_image, workload.large_image_paths),
            "require a region, ms": measure_median_ms(send_steering_request, mention_requests),
            "name a new box, ms": measure_median_ms(send_steering_request, box_requests),
        }


def _measure_api_calls(url: str, workload: Workload) -> Measurements:
    from gradio_client import Client, handle_file

    clients = [Client(url, verbose=False, analytics_enabled=False) for _ in range(_CLIENT_COUNT)]

    def call_api(path: str, client: Any = clients[0]) -> Any:
        return client.predict(handle_file(path), api_name="/caption")

    client_paths = _create_client_images(workload)
    sequential_results = [call_api(path) for path in client_paths]
    concurrent_results: list[Any] = []
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        concurrent_ms = measure_ms(lambda: concurrent_results.extend(pool.map(call_api, client_paths, clients)))

    correct_count = 0
    for index, (actual, expected) in enumerate(zip(concurrent_results, sequential_results, strict=True)):
        if actual == expected and actual["width"] == _BASE_WIDTH + index:
            correct_count += 1
    return {
        "/caption, ms": measure_median_ms(call_api, workload.image_paths[:_API_CALL_COUNT]),
        f"{_CLIENT_COUNT} clients at once, ms": concurrent_ms,
        "clients with their own result": correct_count,
    }


def _create_client_images(workload: Workload) -> list[str]:
    """Write one image of a distinct width for each client, and return the paths."""
    output_paths = []
    for index, source_path in zip(range(_CLIENT_COUNT), cycle(workload.image_paths)):
        output_path = workload.temporary_directory / f"client{index}.jpg"
        with Image.open(source_path) as image:
            image.convert("RGB").resize((_BASE_WIDTH + index, 480)).save(output_path)
        output_paths.append(str(output_path))
    return output_paths
