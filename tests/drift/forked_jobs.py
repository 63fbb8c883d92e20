"""Records many runs of one script as `layerglass capture` does, in forks that share one import of PyTorch.

    python forked_jobs.py SCRIPT FOLDER NAME...

A name is the script's arguments joined by commas. Some words in it are for this file: "ranks=N", "statistics", "op",
"steps=N", "start=N", "keep-going", "no-dropout", "unrecorded", "disk=BYTES" for a file,
and "with=MODULE" to import once. What a rank prints goes to NAME.RANK.log.
"""

import atexit
import dataclasses
import gc
import importlib
import json
import os
import resource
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
    order = Order(
        str(folder),
        start,
        int(own.get("steps", 4)),
        level,
        "statistics" not in own,
        (),
        "keep-going" in own,
        str(folder),
    )
    order = dataclasses.replace(order, no_dropout="no-dropout" in own)
    os.environ.update({**environment, VARIABLE: json.dumps(dataclasses.asdict(order))})
    sys.argv, status = [script, *words], 0
    torch.set_num_threads(1)
    with (folder.parent / f"{folder.name}.{environment.get('RANK', 0)}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if "disk" in own:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(own["disk"]),) * 2)
    if "unrecorded" not in own:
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
            run(
                script,
                folder / name,
                words,
                {**meeting, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {},
            )
        children.append(child)
    return not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419


if __name__ == "__main__":
    for module in {word[5:] for name in sys.argv[3:] for word in name.split(",") if word.startswith("with=")}:
        importlib.import_module(module)
    gc.freeze()  # Else each fork copies the pages of all these modules.
    failed = [name for name in sys.argv[3:] if not record(sys.argv[1], Path(sys.argv[2]), name)]
    logs = [log.read_text() for name in failed for log in Path(sys.argv[2]).glob(f"{name}.*.log")]
    sys.exit(f"failed: {failed}\n{''.join(logs)}" if failed else 0)
