"""MindSpore with one thread. Its threads wait by spinning, which makes small operators slow on a busy machine."""

import pytest

ms = pytest.importorskip("mindspore", reason="MindSpore is not installed")
ms.runtime.dispatch_threads_num(1)
ms.device_context.cpu.op_tuning.threads_num(1)
ms.runtime.launch_blocking()
