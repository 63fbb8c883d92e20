"""The names of Ascend chips, and the families that share an operator store."""

from __future__ import annotations

import difflib
import importlib

from layerglass.base.errors import LayerglassError
from layerglass.op_support.ascend.toolkit import Toolkit

DEFAULT = "Ascend310"
"""msit's."""

_MEMBERS = {
    "310": "310",
    "310B": "310B 310B1 310B2 310B3 310B4",
    "310P": "310P 310P1 310P2 310P3 310P4 310P5 310P7 310P3Vir01 310P3Vir02 310P3Vir04 310P3Vir08",
    # The chip named Ascend910B is of the first generation, and so not of the family of that name.
    "910": "910 910A 910B 910ProA 910ProB 910PremiumA",
    "910B": "910B1 910B2 910B2C 910B3 910B4 910B4-1",
    "910_93": "910_93 910_9361 910_9362 910_9363 910_9372 910_9381 910_9382 910_9391 910_9392",
}
_FAMILIES = {f"Ascend{chip}": f"Ascend{family}" for family, chips in _MEMBERS.items() for chip in chips.split()}


def identify(name: str, toolkit: Toolkit) -> tuple[str, str]:
    """The chip as `atc` spells it, and its family."""
    known = {chip.lower(): chip for chip in (*_FAMILIES, *toolkit.chips)}
    if chip := known.get(name.lower()):
        return chip, toolkit.family_of(chip) or _FAMILIES.get(chip, chip)
    typed = name.lower() if not name[:1].isdigit() else f"ascend{name.lower()}"
    nearest = ", ".join(known[near] for near in difflib.get_close_matches(typed, known, n=3, cutoff=0))
    raise LayerglassError(f"there is no known chip {name!r}; the nearest: {nearest}")


def of_this_machine() -> str | None:
    try:
        name = importlib.import_module("acl").get_soc_name()
    except Exception:  # Without its driver, acl fails in many ways, and another package has the same name.
        return None
    return name if isinstance(name, str) and name else None
