"""What is installed of CANN, found by the variables that its set_env.sh exports."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

_HOMES = ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH")
_FAMILY = re.compile(r"^\s*Short_SoC_version\s*=\s*(\S+)", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Toolkit:
    atc: str | None
    opp: Path | None
    """The folder of the operator packages."""
    chips: dict[str, Path]
    """The settings file of each chip that the toolkit knows."""

    @staticmethod
    def find() -> Toolkit:
        homes = [Path(home) for name in _HOMES if (home := os.environ.get(name))]
        stated = [Path(opp)] if (opp := os.environ.get("ASCEND_OPP_PATH")) else []
        folders = [*stated, *(home / "opp" for home in homes)]
        atc = shutil.which("atc") or next(filter(None, (shutil.which(home / "bin" / "atc") for home in homes)), None)
        roots = [*homes, *(folder.parent for folder in stated)]
        files = [file for root in roots for file in sorted(root.glob("*/data/platform_config/*.ini"))]
        found = next((folder for folder in folders if folder.is_dir()), None)
        return Toolkit(atc and str(Path(atc).absolute()), found, {file.stem: file for file in reversed(files)})

    def family_of(self, chip: str) -> str | None:
        try:
            match = _FAMILY.search(self.chips[chip].read_text(encoding="utf-8-sig", errors="replace"))
        except (KeyError, OSError):
            return None
        return match[1] if match else None
