import tempfile

import pytest
from support.serving import Redis, save_model


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("API_KEY", "API_KEYS", "OPERATOR_KEY", "SECRET", "REDIS"):
        monkeypatch.delenv(f"REDAN_{name}", raising=False)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model.redan")


@pytest.fixture
def redis():
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        server = Redis(folder)
        server.start()
        yield server
        server.stop()
