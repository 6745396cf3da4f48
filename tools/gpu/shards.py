"""A pytest plug-in: run one share of the tests, and note each outcome as soon as it is known."""

import os

from gpu.records import note

INDEX, COUNT = map(int, os.environ["TIGA_CHECK_SHARD"].split("/"))


def pytest_collection_modifyitems(items):
    items[:] = items[INDEX::COUNT]


def pytest_collection_finish(session):
    for item in session.items:
        note(test=item.nodeid, outcome="not finished")


def pytest_collectreport(report):
    if report.failed:
        note(test=report.nodeid, outcome="failed", detail=report.longreprtext)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        note(test=report.nodeid, outcome=report.outcome, detail=report.longreprtext)
