"""Studies run through submitit, with its local executor."""

from pathlib import Path

import pytest
import yaml
from helpers import read_csv_rows
from processes import TINY, list_runs

from syn2real.cli import main

SETTINGS = {"detector.steps": 1, "dataset.only_class": "cone"}


def write_cluster_study(chips, **cluster_options):
    """Write a study file and a cluster file, and return the command line that runs them."""
    Path("mine.yaml").write_text(
        yaml.safe_dump({"data": str(chips), "seeds": [0], "mixes": ["real"], "settings": SETTINGS})
    )
    Path("cluster.yaml").write_text(yaml.safe_dump(cluster_options))
    return ["study", "mine.yaml", "--out", "out", *TINY, "--dataset.test_objects", "4", "--cluster", "cluster.yaml"]


def test_cluster_runs_each_step_as_job_under_one_parent_run(chips, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main(write_cluster_study(chips, executor="local")) == 0
    assert len(list(Path("out/jobs").glob("*_result.pkl"))) == 2
    run_ids = {row["run_id"] for row in read_csv_rows("out/results.csv")}
    *children, parent = list_runs()
    assert len(run_ids) == 1
    assert {run.info.run_id for run in children} == run_ids
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id]


@pytest.mark.parametrize(
    ("cluster_options", "expected_message"),
    [
        ({}, "need one tracking server"),
        ({"executor": "pbs"}, "must be slurm or local"),
        ({"executor": "local", "slurm_partiton": "gpu"}, "Unknown argument 'partiton'"),
        ({"executor": "local", "timeout_min": "long"}, "timeout_min"),
        ({"executor": "local", "nodes": 2}, "one task on one node"),
    ],
)
def test_invalid_cluster_file_is_rejected_before_any_step(
    chips, run_expecting_error, cluster_options, expected_message
):
    line = run_expecting_error(*write_cluster_study(chips, **cluster_options))
    assert line.startswith("syn2real: cluster.yaml: ")
    assert expected_message in line
    assert not Path("out/steps").exists()
