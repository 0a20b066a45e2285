"""A caption job over a directory: earlier results, per-image errors, locks, streams and resuming."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
from factories import EXAMPLES

from nbt import Captioner, NbtError
from nbt.decoding.config import DecodeConfig
from nbt.vision.detectors.factory import load_detector

pytestmark = pytest.mark.usefixtures("shared_extractor")

CAPTION_COMMAND = [sys.executable, "-m", "nbt_apps", "caption", "--device", "cpu"]
IMAGE_NAMES = ("d.jpg", os.fsdecode(b"e\xff.jpg"), "a b/猫.jpg", "c/猫.jpg")  # in the job's order
EARLIER_RESULTS = "earlier results\n"


@pytest.fixture(scope="module")
def extract_content(captioner, tmp_path_factory):
    """A cached function from the bytes of an image file to its features."""
    image_path = tmp_path_factory.mktemp("features") / "image.jpg"
    extract = captioner.extractor.extract

    @cache
    def extract_features(content):
        image_path.write_bytes(content)
        return extract(image_path)

    for name in ("cat.jpg", "coffee.jpg"):
        extract_features((EXAMPLES / name).read_bytes())
    return extract_features


@pytest.fixture
def image_directory(tmp_path, captioner, extract_content, monkeypatch):
    """Four copies of the cat. Their features are cached, so that each job costs only its searches."""

    def extract_cached(source):
        captioner.extractor.load(source)  # Raises the error of an unreadable image.
        return replace(extract_content(Path(source).read_bytes()), name=str(source))

    def extract_many_cached(sources):
        for source in sources:
            try:
                yield extract_cached(source)
            except NbtError as error:
                yield error

    monkeypatch.setattr(captioner.extractor, "extract", extract_cached)
    monkeypatch.setattr(captioner.extractor, "extract_many", extract_many_cached)
    monkeypatch.chdir(tmp_path)
    directory = Path("images")
    for name in IMAGE_NAMES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(EXAMPLES / "cat.jpg", directory / name)
    return directory


@pytest.fixture
def results_path(tmp_path):
    """A file of earlier results, alone in its directory."""
    path = tmp_path / "output/results.jsonl"
    path.parent.mkdir()
    path.write_text(EARLIER_RESULTS)
    return path


@pytest.fixture
def arguments(image_directory, results_path):
    return ["caption", image_directory, "--out", results_path, "--format", "jsonl"]


@pytest.fixture
def captioned_names(monkeypatch):
    """The file names of all images captioned so far. The first run gets Ctrl-C in place of its fourth caption."""
    names = []
    interrupts = [KeyboardInterrupt()]
    caption_many = Captioner.caption_many

    def record_captions(captions):
        for caption in captions:
            if len(names) == 3 and interrupts:
                raise interrupts.pop()
            names.append(os.path.basename(caption.image))
            yield caption

    monkeypatch.setattr(
        Captioner, "caption_many", lambda *args, **options: record_captions(caption_many(*args, **options))
    )
    return names


def list_names(directory):
    return sorted(os.listdir(directory))


def parse_image_names(text):
    return [os.path.basename(json.loads(line)["image"]) for line in text.splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--avoid", "red car"], "red car"),
        (["--boxes", "mistyped.csv"], "mistyped.csv"),
        (["--boxes", "other_images.csv"], "other_images.csv"),
        (["--mention", "dgo"], "4 of 4 images failed"),
        (["--drop", 999], "4 of 4 images failed"),
        (["--draw", "other_images.csv"], "is not a directory"),
        (["--draw", "other_images.csv/drawings"], "is not a directory"),
    ],
)
def test_job_keeps_earlier_results_after_wrong_option(command, arguments, results_path, options, cause):
    Path("other_images.csv").write_text("file_name,label,x1,y1,x2,y2\nother.jpg,dog,10,10,90,90\n")
    status, _, messages = command(*arguments, *options)
    assert status == 1
    assert cause in messages.splitlines()[-1]
    assert results_path.read_text() == EARLIER_RESULTS
    assert list_names(results_path.parent) == [results_path.name]


def test_job_keeps_earlier_results_after_wrong_detector_file(command, arguments, results_path, captioner, monkeypatch):
    Path("boxes.csv").write_text("file_name,label,x1,y1,x2,y2\nother.jpg,dog,10,10,90,90\n")
    monkeypatch.setattr(captioner.extractor, "detector", load_detector("boxes.csv", 512, "cpu"))
    status, _, messages = command(*arguments, "--detector", "boxes.csv")
    assert status == 1
    assert "lists none of the images" in messages
    assert results_path.read_text() == EARLIER_RESULTS


def test_job_keeps_earlier_results_if_most_images_fail(command, arguments, image_directory, results_path):
    shutil.copy(EXAMPLES / "coffee.jpg", image_directory / "d.jpg")
    status, _, messages = command(*arguments, "--mention", "spoon")
    assert status == 1
    assert "earlier results are kept, because 3 of 4 images failed" in messages
    assert results_path.read_text() == EARLIER_RESULTS

    results_path.unlink()
    status, _, messages = command(*arguments, "--mention", "spoon")
    assert status == 1
    assert "Resuming: 1 of 4" in messages
    assert parse_image_names(results_path.read_text()) == ["d.jpg"]
    assert list_names(results_path.parent) == [results_path.name]


def test_job_keeps_earlier_results_at_file_size_limit(command, arguments, results_path):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700, original_limits[1]))
    try:
        status, _, messages = command(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert status == 1
    assert f"{results_path}: cannot write the results (File too large)" in messages
    assert results_path.read_text() == EARLIER_RESULTS

    status, _, messages = command(*arguments)
    assert (status, count_lines(results_path)) == (0, 4)
    assert "Resuming: 1 of 4" in messages
    assert list_names(results_path.parent) == [results_path.name]


def test_job_keeps_resume_log_until_results_are_synced(command, arguments, results_path, monkeypatch):
    def raise_disk_error(_descriptor):
        raise OSError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_error)
        assert command(*arguments)[0] == 1
    assert results_path.read_text() == EARLIER_RESULTS
    assert list_names(results_path.parent) == [".results.jsonl.progress", results_path.name]
    assert "Resuming: 4 of 4" in command(*arguments)[2]
    assert count_lines(results_path) == 4


@pytest.mark.parametrize("failure", ["unreadable", "box_outside_image", "avoided_label"])
def test_job_completes_after_one_image_fails(command, arguments, image_directory, results_path, failure):
    rows = ["file_name,label,x1,y1,x2,y2", "c/猫.jpg,cat,10,10,400,290"]
    if failure == "unreadable":
        (image_directory / "d.jpg").write_text("no image")
    elif failure == "box_outside_image":
        rows.append("d.jpg,dog,5000,5000,6000,6000")
    else:
        rows.append("d.jpg,dog,10,10,400,290")
    Path("boxes.csv").write_text("\n".join(rows), encoding="utf-8")
    options = ["--avoid", "dog"] if failure == "avoided_label" else []
    status, _, messages = command(*arguments, "--boxes", "boxes.csv", *options)
    assert status == 1
    assert "d.jpg: " in messages
    assert parse_image_names(results_path.read_text()) == [os.path.basename(name) for name in IMAGE_NAMES[1:]]
    assert list_names(results_path.parent) == [results_path.name]


def test_job_completes_after_one_search_fails(command, arguments, results_path, monkeypatch):
    monkeypatch.setattr("nbt.captioner.DecodeConfig", partial(DecodeConfig, max_words=5))
    labels = ["dog", "cup", "bus", "bed", "kite", "vase"]
    rows = [f"d.jpg,{label},{50 * index},10,{50 * index + 40},90" for index, label in enumerate(labels)]
    Path("boxes.csv").write_text("\n".join(["file_name,label,x1,y1,x2,y2", *rows]))
    status, _, messages = command(*arguments, "--boxes", "boxes.csv")
    assert (status, count_lines(results_path)) == (1, 3)
    assert "d.jpg: beam search found no caption" in messages


def test_job_completes_after_one_drawing_fails(command, arguments, results_path):
    Path("drawings/d.boxes.jpg").mkdir(parents=True)
    status, _, messages = command(*arguments, "--draw", "drawings")
    assert (status, count_lines(results_path)) == (1, 4)
    assert "d.jpg" in messages
    assert [path.is_file() for path in sorted(Path("drawings").iterdir())] == [False, True, True, True]


@pytest.mark.parametrize("shared_option", [["--out", "first.txt"], ["--draw", "drawings"]])
def test_job_refuses_second_run_on_same_output(command, image_directory, monkeypatch, shared_option):
    second_results = []
    caption_many = Captioner.caption_many

    def start_second_run(self, image_paths, *args, **options):
        if len(image_paths) > 1:
            second_results.append(command("caption", image_directory / "d.jpg", *shared_option))
        return caption_many(self, image_paths, *args, **options)

    monkeypatch.setattr(Captioner, "caption_many", start_second_run)
    assert command("caption", image_directory, "--out", "first.txt", "--draw", "drawings")[0] == 0
    ((status, output, messages),) = second_results
    assert (status, output) == (1, "")
    assert "another process is writing" in messages
    assert Path("first.txt").read_text().count(".jpg: ") == 4
    assert list_names(".") == ["drawings", "first.txt", "images"]
    assert len(list_names("drawings")) == 4


def test_job_streams_to_named_pipe(command, image_directory):
    pipe_path = Path("pipe")
    os.mkfifo(pipe_path)
    with ThreadPoolExecutor(1) as pool:
        pipe_content = pool.submit(pipe_path.read_text)
        keep_alive = pipe_path.open("w")  # Ends the reader even if the job never opens the pipe.
        with keep_alive:
            status = command("caption", image_directory, "--out", pipe_path, "--format", "jsonl")[0]
    assert (status, len(parse_image_names(pipe_content.result()))) == (0, 4)
    assert pipe_path.is_fifo()
    assert list_names(".") == ["images", "pipe"]


def test_job_replaces_target_of_symbolic_link(command, image_directory, results_path):
    Path("link.jsonl").symlink_to(results_path)
    assert command("caption", image_directory, "--out", "link.jsonl", "--format", "jsonl")[0] == 0
    assert Path("link.jsonl").is_symlink()
    assert count_lines(results_path) == 4


@pytest.mark.parametrize("output_format", ["coco", "csv"])
def test_job_resumes_after_interrupt_and_detects_changed_image(
    command, image_directory, results_path, captioned_names, output_format
):
    arguments = ["caption", image_directory, "--out", results_path, "--format", output_format, "--draw", "drawings"]
    status, _, messages = command(*arguments)
    assert (status, len(messages.splitlines())) == (130, 1)
    assert results_path.read_text() == EARLIER_RESULTS

    shutil.copy(EXAMPLES / "coffee.jpg", image_directory / "a b/猫.jpg")
    drawing_time = os.stat("drawings/d.boxes.jpg").st_mtime_ns
    assert command(*arguments)[0] == 0
    assert captioned_names[3:] == ["猫.jpg", "猫.jpg"]
    assert results_path.read_text().count(" cat ") == 3
    assert " cup " in results_path.read_text()
    assert len(list_names("drawings")) == 4
    assert os.stat("drawings/d.boxes.jpg").st_mtime_ns == drawing_time
    assert list_names(results_path.parent) == [results_path.name]


def test_job_restarts_with_other_settings(command, arguments, results_path, captioned_names):
    assert command(*arguments)[0] == 130
    assert command(*arguments, "--avoid", "close")[0] == 0
    assert len(captioned_names[3:]) == 4
    assert list_names(results_path.parent) == [results_path.name]


@pytest.mark.parametrize("options", [["--avoid", "red car"], ["--mention", "dgo"], ["--mention", "spoon"]])
@pytest.mark.usefixtures("captioned_names")
def test_job_resumes_after_intervening_mistyped_run(command, arguments, image_directory, results_path, options):
    results_path.unlink()
    shutil.copy(EXAMPLES / "coffee.jpg", image_directory / "d.jpg")
    assert command(*arguments)[0] == 130
    assert command(*arguments, *options)[0] == 1
    status, _, messages = command(*arguments)
    assert (status, count_lines(results_path)) == (0, 4)
    assert "Resuming: 3 of 4" in messages


def test_job_removes_lock_on_sigterm(command, arguments, results_path, monkeypatch):
    def send_sigterm(_self, image_paths, *_args, **_options):
        if image_paths and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            signal.raise_signal(signal.SIGTERM)
        return iter(())

    monkeypatch.setattr(Captioner, "caption_many", send_sigterm)
    assert command(*arguments)[0] == 130
    assert list_names(results_path.parent) == [results_path.name]


def test_job_resumes_after_kill(command, tmp_path, results_path):
    image_names = [f"{index:02}.jpg" for index in range(44)]
    for name in image_names:
        (tmp_path / name).symlink_to(EXAMPLES / "cat.jpg")
    log_path = results_path.with_name(".results.jsonl.progress")
    options = [tmp_path, "--out", results_path, "--format", "jsonl"]
    with subprocess.Popen([*CAPTION_COMMAND, *options]) as process:
        while process.poll() is None and count_lines(log_path) < 20:
            time.sleep(0.01)
        process.kill()
    assert results_path.read_text() == EARLIER_RESULTS

    with log_path.open("a") as file:
        file.write('{"signature": [1, ')
    status, _, messages = command("caption", *options)
    assert status == 0
    assert "Resuming: " in messages
    assert parse_image_names(results_path.read_text()) == image_names
    assert list_names(results_path.parent) == [results_path.name]


@pytest.mark.parametrize("cause", ["pipe was closed", "No space left"])
def test_job_reports_unwritable_standard_output_in_one_line(cause):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as closed_pipe, open("/dev/full", "w") as full_device:
        output = closed_pipe if "pipe" in cause else full_device
        arguments = [*CAPTION_COMMAND, EXAMPLES / "cat.jpg"]
        result = subprocess.run(arguments, stdout=output, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert cause in result.stderr
