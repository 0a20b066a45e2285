"""The demo's API, its access control, and its isolation from the environment."""

import base64
import io
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from factories import EXAMPLES
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from nbt_apps.demo.server import serve_demo
from nbt_apps.service import CaptionService
from PIL import ExifTags, Image

from nbt import NbtError

CAT_JPEG = (EXAMPLES / "cat.jpg").read_bytes()


@pytest.fixture
def http_client(demo_url):
    with httpx.Client(base_url=demo_url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def gradio_client(demo_url):
    return Client(demo_url, verbose=False, analytics_enabled=False)


@pytest.fixture
def closed_proxy_url():
    """The URL of a loopback port that this test has bound and that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def test_caption_endpoint_returns_record(gradio_client, cat):
    record = gradio_client.predict(handle_file(EXAMPLES / "cat.jpg"), api_name="/caption")
    assert record == cat.to_dict() | {"image": "cat.jpg"}


def test_caption_endpoint_rejects_bad_input_and_urls(gradio_client, demo_url):
    for upload, cause in [
        (None, "No image"),
        (handle_file(__file__), r"^test_server\.py: not an image"),
        (handle_file(f"{demo_url}nbt/examples/cat"), "no URL"),
    ]:
        with pytest.raises(AppError, match=cause):
            gradio_client.predict(upload, api_name="/caption")


def test_steer_route_separates_concurrent_clients(http_client):
    def get_result_width(width):
        content = encode_jpeg(Image.open(EXAMPLES / "cat.jpg").resize((width, 200)))
        token = http_client.post("nbt/open", content=content).json()["token"]
        return http_client.post("nbt/steer", json={"token": token, "avoid": "close"}).json()["result"]["width"]

    widths = list(range(300, 308))
    with ThreadPoolExecutor(len(widths)) as pool:
        assert list(pool.map(get_result_width, widths)) == widths


def test_steer_route_rejects_unknown_token_and_invalid_box(http_client):
    assert "no longer has this image" in http_client.post("nbt/steer", json={"token": "unknown"}).json()["error"]
    request = {"token": "", "boxes": [{"label": "x", "box": [5, 5, 1, 1]}]}
    assert "x2" in http_client.post("nbt/steer", json=request).json()["error"]


def test_open_route_returns_upright_preview_without_metadata(http_client):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "secret"
    content = encode_jpeg(Image.open(EXAMPLES / "cat.jpg"), exif=exif, comment="secret")
    data_url = http_client.post("nbt/open", content=content).json()["preview"]
    preview = base64.b64decode(data_url.partition(",")[2])
    assert b"secret" not in preview
    assert Image.open(io.BytesIO(preview)).size == (300, 451)


def test_server_never_serves_upload(http_client):
    (path,) = http_client.post("gradio_api/upload", files={"files": ("cat.jpg", CAT_JPEG)}).json()
    assert Path(path).exists()
    indirect_path = f"{os.environ['GRADIO_TEMP_DIR']}/results/%2e%2e/{Path(path).parent.name}/cat.jpg"
    for route in (f"file={path}", f"file/{path}", f"file={indirect_path}"):
        assert http_client.get(f"gradio_api/{route}").status_code == 403


def test_server_limits_upload_size(http_client):
    content = bytes(51 * 2**20)
    assert http_client.post("nbt/open", content=content).status_code == 413
    assert http_client.post("gradio_api/upload", files={"files": ("big.jpg", content)}).status_code == 413
    config = http_client.get("config").json()
    assert (config["analytics_enabled"], config["max_file_size"]) == (False, 50 * 2**20)


def test_server_rejects_other_hosts_and_sites(http_client):
    assert http_client.get("", headers={"host": "other.example"}).status_code == 400
    for fetch_mode, expected_status in [("cors", 403), ("navigate", 200)]:
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-mode": fetch_mode}
        assert http_client.get("", headers=headers).status_code == expected_status


def test_server_listens_on_ipv6_loopback(captioner):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs an IPv6 loopback address")
    with serve_demo(CaptionService(captioner), "::1") as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert url.startswith("http://[::1]:")
        assert client.get("nbt/examples/cat").content == CAT_JPEG
        assert client.get("", headers={"host": "other.example"}).status_code == 400


def test_service_rejects_request_when_queue_is_full(captioner, monkeypatch):
    monkeypatch.setattr("nbt_apps.service.MAX_QUEUED_REQUESTS", 0)
    with pytest.raises(NbtError, match="busy"):
        CaptionService(captioner).open_image(CAT_JPEG, neutral=False)


def test_demo_command_ignores_environment_and_deletes_uploads(tmp_path, closed_proxy_url):
    environment = {
        **os.environ,
        "TMPDIR": str(tmp_path),
        "GRADIO_SERVER_NAME": "127.0.0.2",
        "GRADIO_VIBE_MODE": "1",
        "GRADIO_WATCH_DIRS": str(tmp_path),
        "GRADIO_ROOT_PATH": "/prefix",
        "http_proxy": closed_proxy_url,
        "no_proxy": "",
    }
    arguments = [sys.executable, "-m", "nbt_apps", "demo", "--device", "cpu"]
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "The demo is at" in line).split()[5]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                (upload_path,) = client.post("gradio_api/upload", files={"files": ("cat.jpg", CAT_JPEG)}).json()
                config = client.get("config").json()
                editor_status = client.get("gradio_api/vibe-code").status_code
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert url.startswith("http://127.0.0.1:")
    assert (config["vibe_mode"], config["dev_mode"], editor_status) == (False, False, 403)
    assert "prefix" not in config["root"]
    assert tmp_path in Path(upload_path).parents
    assert not list(tmp_path.rglob("*.jpg"))
