"""A real JupyterLab on loopback, with nothing that would look beyond this machine."""

import json
import os
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest

TOKEN, PREFIX = "made-up-token", "/user/someone/"


class Lab:
    def __init__(self, folder, root):
        homes = {f"JUPYTER_{name}_DIR": str(folder / name.lower()) for name in ("CONFIG", "DATA", "RUNTIME")}
        homes |= {
            name: str(folder / name)
            for name in ("IPYTHONDIR", "LAYERGLASS_CACHE", "LAYERGLASS_DATA", "XDG_CONFIG_HOME")
        }
        settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
        config = {
            "ServerApp": {"ip": "127.0.0.1", "port": 0, "base_url": PREFIX, "root_dir": str(root), "allow_root": True},
            "LanguageServerManager": {"autodetect": False},
            "IdentityProvider": {"token": TOKEN},
            "LabApp": {
                "news_url": None,
                "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
                "extension_manager": "readonly",
            },
        }
        config["ServerApp"]["tornado_settings"] = {"page_config_data": {"buildCheck": False, "buildAvailable": False}}
        (folder / "config/jupyter_server_config.json").write_text(json.dumps(config))
        self.root = root
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-m", "jupyterlab", "--no-browser"]
            self.process = subprocess.Popen(command, cwd=folder, env=os.environ | homes, stdout=log, stderr=log)
        facts, deadline = folder / f"runtime/jpserver-{self.process.pid}.json", time.monotonic() + 120
        while not self._answers(facts):
            if time.monotonic() > deadline or self.process.poll() is not None:
                self.stop()
                pytest.fail((folder / "log").read_text())
            time.sleep(0.2)

    def _answers(self, facts):
        """Jupyter writes that file a moment before it listens."""
        try:
            self.url = f"http://127.0.0.1:{json.loads(facts.read_text())['port']}{PREFIX}"
            return bool(self.ask("api/status"))
        except (OSError, ValueError):
            return False

    def ask(self, path, body=None, **headers):
        headers = {"Authorization": f"token {TOKEN}", "Content-Type": "application/json"} | headers
        return ask(self.url + path, body, headers)

    def hub(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "notebooks.supervised" in " ".join(child.cmdline()))

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


def ask(url, body=None, headers=()):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), dict(headers))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=90) as response:
        return json.load(response)
