"""The script that a `Worker`'s child process runs. It imports as little as it can, to start quickly."""

import importlib.machinery
import marshal
import os
import sys


def _serve(most_memory: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get among the replies.
    if most_memory and sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        limit = most_memory if soft == resource.RLIM_INFINITY else min(most_memory, soft)
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    modules = {}
    while size := int.from_bytes(sys.stdin.buffer.read(8), "big"):
        file, name, arguments = marshal.loads(sys.stdin.buffer.read(size))
        try:
            if file not in modules:
                importlib.machinery.SourceFileLoader("tasks", file).exec_module(module := type(sys)("tasks"))
                modules[file] = module
            reply = marshal.dumps((True, getattr(modules[file], name)(*arguments)))
        except Exception as error:
            cause = "it ran out of memory" if isinstance(error, MemoryError) else str(error) or type(error).__name__
            reply = marshal.dumps((False, cause))
        replies.write(len(reply).to_bytes(8, "big") + reply)
        replies.flush()


if __name__ == "__main__":
    sys.path += sys.argv[2:]
    _serve(int(sys.argv[1]))
