"""The examples in the manual run, and its links resolve."""

import re
import shlex
import shutil

import pytest
from factories import EXAMPLES, ROOT
from nbt_apps.cli.main import main
from PIL import Image

README_PATH = ROOT / "README.md"
PAGE_PATHS = [README_PATH, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
PAGES_WITH_EXAMPLES = [path for path in PAGE_PATHS if PYTHON_EXAMPLE.search(path.read_text(encoding="utf-8"))]


@pytest.fixture
def working_directory(tmp_path, captioner, monkeypatch):
    """A current directory with the example images. All commands share the session's feature extractor."""
    monkeypatch.setattr("nbt.vision.extractor.FeatureExtractor", lambda *_: captioner.extractor)
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page_path", PAGES_WITH_EXAMPLES, ids=lambda path: path.name)
def test_manual_python_examples_run(page_path, capsys):
    for example in PYTHON_EXAMPLE.findall(page_path.read_text(encoding="utf-8")):
        exec(example, {})
        assert "cup" in capsys.readouterr().out


def test_readme_commands_succeed(working_directory, capsys):
    image_directory = working_directory / "images"
    image_directory.mkdir()
    rows = ["file_name,caption"]
    for index in range(10):
        Image.open(EXAMPLES / "cat.jpg").rotate(index).save(image_directory / f"{index}.jpg")
        rows.append(f"{index}.jpg,A cat purrs.")
    (working_directory / "captions.csv").write_text("\n".join(rows))

    commands = re.findall(r"^    nbt (.*)", README_PATH.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(commands) >= 5
    extra_arguments = {"train": ["--max-steps", "3"], "evaluate": ["--no-java"]}
    for command in commands:
        arguments = shlex.split(command)
        with pytest.raises(SystemExit) as exit_info:
            main(arguments + extra_arguments.get(arguments[0], []))
        assert exit_info.value.code == 0, capsys.readouterr().err
    assert "BLEU-4" in (working_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_manual_links_resolve(page_path):
    for file_name, anchor in RELATIVE_LINK.findall(page_path.read_text(encoding="utf-8")):
        target_path = page_path.parent / file_name if file_name else page_path
        assert target_path.exists(), file_name
        if anchor:
            heading = rf"(?im)^#+ {anchor.replace('-', '.')}$"
            assert re.search(heading, target_path.read_text(encoding="utf-8")), f"{file_name}#{anchor}"
