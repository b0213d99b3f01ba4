"""What a simulation reports of flavors."""

import json

from typer.testing import CliRunner

from admitq.cli.app import build_app

SCENARIO = {
    "queues": {"owner": {"quota": {"gpu:h100": 2}}},
    "nodes": {
        "a": {"resources": {"cpu": 2, "gpu": 2}, "flavor": "a100"},
        "h": {"resources": {"cpu": 2, "gpu": 2}, "flavor": "h100"},
    },
    "jobs": [
        {
            "id": "guest",
            "queue": "guest",
            "resources": {"cpu": 1, "gpu": 2},
            "flavors": ["h100", "a100"],
            "runs_for": 10,
        },
        {
            "id": "owner",
            "queue": "owner",
            "resources": {"gpu": 2},
            "flavors": ["h100"],
            "submit_at": 5,
            "runs_for": 10,
        },
    ],
}


def test_a_named_flavor_has_its_own_figures_and_lost_work_counts_once(tmp_path):
    (path := tmp_path / "work.json").write_text(json.dumps(SCENARIO))
    report = tmp_path / "report.html"
    done = CliRunner().invoke(build_app(), ["simulate", str(path), "--json", "--report", str(report)])
    assert done.exit_code == 0, done.exception
    found = json.loads(done.stdout)
    assert [run["flavor"] for run in found["jobs"]["guest"]["runs"]] == ["h100", "a100"]
    pool = found["summary"]["pool"]
    assert pool["utilisation"] == {"cpu": 0.25, "gpu": 0.8333, "gpu:h100": 1}
    assert pool["work_lost"] == {"cpu": 5, "gpu": 10}
    assert "gpu:h100" in report.read_text() and "cpu:h100" not in report.read_text()
