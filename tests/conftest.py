import pytest
from factories import EXAMPLES
from hypothesis import settings

from nbt import Captioner

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def user_data_directory(tmp_path_factory):
    """Keeps the registry of local models out of the user's own data directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user_data")))
        yield


@pytest.fixture(scope="session")
def captioner():
    return Captioner.load(device="cpu")


@pytest.fixture(scope="session")
def cat(captioner):
    """The default caption of the example cat."""
    return captioner.caption(EXAMPLES / "cat.jpg")
