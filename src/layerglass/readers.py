"""The readers of live models and of our own results. They sit here because `formats` may not import what they read."""

from layerglass.formats.builtin import is_profile, is_pytorch, is_report, read_with
from layerglass.formats.reader import Reader

PROFILE = Reader("profile", is_profile, read_with("profiling.reader"))
PYTORCH = Reader("pytorch", is_pytorch, read_with("runtimes.torch.reader"), (".pt2",))
REPORT = Reader("report", is_report, read_with("report.reader"))
