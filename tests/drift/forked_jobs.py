"""Records many runs of one script as `layerglass capture` does, in forks that share one import of PyTorch.

    python forked_jobs.py SCRIPT FOLDER NAME...

A name is the script's arguments joined by commas. "ranks=2", "statistics", "op" and "start=N" in it are for this file.
"""

import atexit
import dataclasses
import json
import os
import runpy
import socket
import sys
import traceback
from pathlib import Path

import torch._dynamo  # Every optimizer imports it.
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

import layerglass.runtimes.torch.capture.script  # noqa: F401
from layerglass.capturing import in_job
from layerglass.capturing.command import VARIABLE, Order


def run(script, folder, words, environment):
    own = dict(word.partition("=")[::2] for word in words)
    level, start = "op" if "op" in own else "module", int(own.get("start", 0))
    order = Order(str(folder), start, int(own.get("steps", 4)), level, "statistics" not in own, (), False, str(folder))
    os.environ.update({**environment, VARIABLE: json.dumps(dataclasses.asdict(order))})
    sys.argv, status = [script, *words], 0
    torch.set_num_threads(1)
    in_job.start()
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def record(script, folder, name):
    words = name.split(",")
    ranks = next((int(word[6:]) for word in words if word.startswith("ranks=")), 1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    if sys.platform == "linux":
        meeting["GLOO_SOCKET_IFNAME"] = "lo"
    children = []
    for rank in range(ranks):
        if not (child := os.fork()):
            run(script, folder / name, words, {**meeting, "RANK": str(rank)} if ranks > 1 else {})
        children.append(child)
    return not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419


if __name__ == "__main__":
    failed = [name for name in sys.argv[3:] if not record(sys.argv[1], Path(sys.argv[2]), name)]
    sys.exit(f"failed: {failed}" if failed else 0)
