"""A case is the arguments of the golden's run, and those that the suspect's has besides."""

import layerglass


def names_of(golden, change):
    return golden or "plain", f"{golden},{change}".lstrip(",")


def all_names(*tables):
    return [name for table in tables for case in table for name in names_of(*case[:2])]


def compared(runs, golden, change):
    return layerglass.diff(*(runs / name for name in names_of(golden, change)))


def assert_named(report, stage, kind, words):
    assert [(culprit.stage, culprit.cause and culprit.cause.kind) for culprit in report.culprits] == [(stage, kind)]
    assert words in report.culprits[0].explanation
