import pytest
from nbt_apps.cli.main import main


@pytest.fixture
def command(capsys):
    """A function that runs nbt in this process and returns its exit status, standard output and standard error."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def shared_extractor(monkeypatch, captioner):
    """Makes commands use the session's feature extractor instead of loading the vision networks again."""
    monkeypatch.setattr("nbt.vision.extractor.FeatureExtractor", lambda *_: captioner.extractor)
