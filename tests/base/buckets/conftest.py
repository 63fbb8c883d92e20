import os
import shutil

import pytest
from s3_server import KEY, SECRET, Server

from layerglass.base.buckets.service import Service


def confine(patch, endpoint):
    """No setting of the machine's own counts, and no request can go anywhere but to the test's server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "OBS_", "S3_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": endpoint}
    settings |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in settings.items():
        patch.setenv(f"AWS_{name}", value)


@pytest.fixture(scope="package")
def running_server(tmp_path_factory):
    if (program := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS is not on PATH; .ci/run shows how to install it")
    with pytest.MonkeyPatch.context() as patch:
        server = Server(program, tmp_path_factory.mktemp("s3"))
        confine(patch, server.endpoint)
        server.start()
    yield server
    server.stop()


@pytest.fixture
def server(running_server, monkeypatch, tmp_path_factory):
    confine(monkeypatch, running_server.endpoint)
    for name in ("LAYERGLASS_CACHE", "LAYERGLASS_DATA"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("own")))
    return running_server


@pytest.fixture
def fetched(monkeypatch):
    """The length of each range that is asked for."""
    lengths, read = [], Service.read

    def counted(service, key, start, end):
        lengths.append(end - start)
        return read(service, key, start, end)

    monkeypatch.setattr(Service, "read", counted)
    return lengths
