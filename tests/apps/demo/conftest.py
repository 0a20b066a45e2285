import shutil
from importlib.util import find_spec

import pytest
from factories import EXAMPLES, make_model

from nbt.models.factory import build_model
from nbt.models.file import TrainedModel, save_model
from nbt.models.provenance import TrainingHistory, TrainingSet

collect_ignore_glob = [] if find_spec("gradio") else ["test_*.py"]


@pytest.fixture(scope="package")
def demo_url(captioner, tmp_path_factory):
    """The URL of a running demo whose comparison model is an untrained Up-Down baseline."""
    from nbt_apps.demo.server import serve_demo
    from nbt_apps.service import CaptionService

    captioner.detect(EXAMPLES / "coffee.jpg")  # Loads the vision networks outside the page's timeouts.
    template = make_model(arch="updown")
    network = captioner.model.network
    name_vectors = network.name_vectors[: len(template.name_vectors)]
    baseline = build_model(template.config, template.vocabulary, name_vectors, network.channels)
    baseline_path = tmp_path_factory.mktemp("comparison") / "baseline.safetensors"
    save_model(TrainedModel(baseline, captioner.extractor.config, TrainingHistory(), TrainingSet()), baseline_path)
    with serve_demo(CaptionService(captioner, str(baseline_path))) as url:
        yield url


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    executable_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-background-networking", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=flags)
