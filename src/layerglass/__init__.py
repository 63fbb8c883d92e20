"""See inside a neural network and name the layer at fault."""

from __future__ import annotations

from typing import Any

import lazy_loader

from layerglass.base.display import DisplayedWithGraph

# The public names are in __init__.pyi. Each is imported at its first use, so that `import layerglass` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _html_of(caption: str, result: Any) -> str:
    from layerglass.viewer.notebooks.cells import inline

    return inline(caption, result)


DisplayedWithGraph.html_of = _html_of


def load_ipython_extension(shell: Any) -> None:
    from layerglass.viewer.notebooks.magic import layerglass

    shell.register_magic_function(layerglass)
