"""A real S3 server on loopback: SeaweedFS, with made-up keys."""

import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

import s3fs

KEY, SECRET = "made-up-access-key", "made-up/secret-key"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(self, program, folder):
        self.folder = folder
        ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *(program, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.raftHashicorp", "-volume.preStopSeconds=0"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.files = s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            use_listings_cache=False,
            # The server now and then fails one of several uploads that arrive together.
            config_kwargs={"retries": {"total_max_attempts": 5, "mode": "standard"}, "region_name": "us-east-1"},
        )

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while True:
            try:
                if not self.files.exists("runs"):
                    self.files.mkdir("runs")
                self.files.pipe("runs/ready", b"ready" * 1000)
                return self.files.cat("runs/ready")
            except Exception:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.stop()
                    raise
                time.sleep(0.2)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def upload(self, folder, to):
        """As `aws s3 sync` would."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.files.pipe({f"runs/{to}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths})
        return f"s3://runs/{to}"
