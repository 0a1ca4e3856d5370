"""Shows the findings of a failed test, and keeps its reports. pytest loads this by itself."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any, Generator

import pytest

from . import runs
from .report import Report

PROPERTY = "logitdiff_report"
Wrapper = Generator[None, Any, None]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("logitdiff").addoption(
        "--logitdiff-dir",
        metavar="DIR",
        default="logitdiff-runs",
        help="where to save the runs of logitdiff.check and logitdiff.run (default: %(default)s)",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Wrapper:
    parent = Path(item.config.invocation_params.dir, item.config.getoption("logitdiff_dir"))
    command = shlex.join(["pytest", item.config.cwd_relative_nodeid(item.nodeid)])
    outer, runs.scope = runs.scope, runs.Scope(parent, item.name, command)
    yield
    runs.scope = outer


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
    result = (yield).get_result()
    if call.when == "teardown":
        return
    reports = _reports(item)
    if call.when == "call" and result.passed and any(map(_is_overlooked, reports)):
        result.outcome = "failed"
        result.longrepr = "logitdiff compared too little to tell, and the test did not notice"
    if not result.failed:
        return
    for report in reports:
        item.user_properties.append((PROPERTY, str(report.page)))
        result.user_properties.append((PROPERTY, str(report.page)))
        is_in_traceback = call.excinfo and getattr(call.excinfo.value, "report", None) is report
        if not is_in_traceback:
            result.sections.append(("logitdiff", str(report)))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    failed = [*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")]
    lines = [
        f"{result.nodeid}: {page}"
        for result in failed
        for name, page in getattr(result, "user_properties", [])
        if name == PROPERTY
    ]
    if lines:
        terminalreporter.section("logitdiff reports")
        terminalreporter.line("\n".join(lines))


def _reports(item: pytest.Item) -> list[Report]:
    """Those that the test made, and those that a fixture made earlier and gave it."""
    given = (getattr(item, "funcargs", None) or {}).values()
    made = runs.scope.reports if runs.scope else []
    return list(dict.fromkeys([*made, *(value for value in given if isinstance(value, Report))]))


def _is_overlooked(report: Report) -> bool:
    """Otherwise `assert not report.findings` would pass where nothing was compared."""
    return report.data["verdict"] == "inconclusive" and not report._verdict_was_read
