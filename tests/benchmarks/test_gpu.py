"""`make gpu`, rehearsed in the interpreter."""

import json

from tests.support import python


def gpu(report, *options):
    return python("-m", "benchmarks.gpu", "--interpreter", "--report", report, *options)


def test_it_keeps_to_its_budget_resumes_and_reports(tmp_path):
    path, items = tmp_path / "gpu.json", ["ragged/single/1", "test/tests/public/tools/test_machine_code.py"]
    only = [word for item in items for word in ("--only", item)]
    assert gpu(path, "--minutes", 0, *only).returncode == 0
    assert json.loads(path.read_text())["pending"] == items

    assert f"ok     {items[0]}" in gpu(path, *only[:2]).stdout
    done = gpu(path, *only)
    assert items[0] not in done.stdout and "3 passed" in done.stdout and done.returncode == 0
    report = json.loads(path.read_text())
    assert (list(report["items"]), report["failed"], report["pending"]) == (items, [], [])
    assert report["items"][items[0]]["schedules"]


def test_it_overwrites_no_other_file(tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    assert gpu(tmp_path / "mine.json").returncode == 2
    assert (tmp_path / "mine.json").read_text() == "{}"
