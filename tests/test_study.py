import json
import os
import shutil
import time
from pathlib import Path

import pytest
import yaml
from helpers import SEVEN_MIXES, SMOKE_STUDY, read_csv_rows
from processes import Command, run_successfully

import syn2real
from syn2real.cli import main
from syn2real.studies import runner
from syn2real.tracking.store import create_client

pytestmark = pytest.mark.usefixtures("fast_evaluation")


@pytest.fixture(scope="module")
def small_chips(tmp_path_factory):
    """Few scenes, because evaluating an untrained detector dominates the run time."""
    options = {"simulated_scenes": 12, "test": 0.2, "chip_px": 64}
    return syn2real.prepare("simulated", tmp_path_factory.mktemp("small_chips"), overrides={"dataset": options})


def read_results(directory):
    return read_csv_rows(Path(directory, "results.csv"))


def get_study_runs(experiment):
    """Return the study's parent run and its children."""
    client = create_client()
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    (parent,) = (run for run in runs if "study" in run.data.params)
    return parent, [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]


def write_study(source, **fields):
    """Write a minimal study file with `fields` added, and return the command line that runs it."""
    detector = {"backbone": "test_resnet", "steps": 1, "threshold": 0.5}
    settings = {"detector": detector, "generator": {"channels": [8]}, "dataset": {"only_class": "cylinder"}}
    base = {"data": str(source), "preset": "smoke", "seeds": [0], "settings": settings}
    Path("mine.yaml").write_text(yaml.safe_dump(base | fields, sort_keys=False))
    return ["study", "mine.yaml", "--out", "out"]


def test_smoke_study_reports_seven_mixes_in_csv_html_and_mlflow(smoke_study_directory):
    rows, (parent, runs) = read_results(smoke_study_directory), get_study_runs("smoke")
    assert list(rows[0])[:6] == ["mix", "seed", "precision_50", "precision_75", "precision_90", "aupc"]
    assert [row["mix"] for row in rows] == SEVEN_MIXES
    assert float(rows[0]["box_ap50"]) > 0.1  # even this small detector learns from real chips
    runs_by_mix = {run.data.tags["mix"]: run for run in runs if "mix" in run.data.tags}
    assert parent.info.status == "FINISHED"
    assert len({frozenset(run.data.metrics) for run in runs_by_mix.values()}) == 1
    for row in rows:
        run = runs_by_mix[row["mix"]]
        assert (run.data.tags["seed"], run.info.run_id) == (row["seed"], row["run_id"])
        assert run.data.metrics["test/aupc"] == pytest.approx(float(row["aupc"]), abs=1e-6)
        assert run.data.params["synthetic_images"] == str(12 * len(row["mix"].split("+")))
    report = (smoke_study_directory / "report.html").read_text(encoding="utf-8")
    assert all(text in report for text in ("Table I:", "Table II:", "Table III", "Fig. 3", "Fig. 4", "small detector"))
    assert report.count(">cannot tell<") == 6  # a verdict requires three seeds
    assert report.count("<img") == report.count('src="data:image/png') == 16


def test_completed_study_reruns_no_steps(smoke_study_directory, monkeypatch):
    expected = read_results(smoke_study_directory)
    monkeypatch.setattr(runner, "STEP_HANDLERS", {})
    syn2real.study(SMOKE_STUDY, smoke_study_directory)
    assert read_results(smoke_study_directory) == expected


def test_report_supports_steps_stored_without_pooled_curves(smoke_study_directory, tmp_path):
    output_directory = shutil.copytree(
        smoke_study_directory, tmp_path / "earlier", ignore=shutil.ignore_patterns("*.ckpt", ".mlflow*")
    )
    for path in output_directory.glob("steps/*/detector/test_details.json"):
        details = json.loads(path.read_text())
        path.write_text(json.dumps({name: details[name] for name in details.keys() - {"near", "overlapping"}}))
    current_report = (smoke_study_directory / "report.html").read_text(encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        legacy_report = syn2real.study(SMOKE_STUDY, output_directory).read_text(encoding="utf-8")
    assert read_results(output_directory) == read_results(smoke_study_directory)
    assert legacy_report.count("<td>–</td>") == current_report.count("<td>–</td>") + 8 * 4  # noqa: RUF001


def test_study_continues_after_failed_step_and_retries_only_incomplete_steps(small_chips, monkeypatch, capsys):
    sources = {"<b>few": {"make": "augmented", "count": 4}, "=noisy": {"make": "noisy", "of": "<b>few", "by": 0.5}}
    command = write_study(small_chips, sources=sources, mixes=["=noisy", "<b>few"])
    with monkeypatch.context() as patch:
        patch.setitem(runner.STEP_HANDLERS, "noisy", lambda *_: 1 / 0)
        assert main(command) == 2
    assert "2 of 5 steps were not done. Add noise for =noisy, seed 0: ZeroDivisionError" in capsys.readouterr().err
    assert [row["mix"] for row in read_results("out")] == ["<b>few"]
    assert "2 steps were not done" in Path("out/report.html").read_text(encoding="utf-8")
    assert get_study_runs("syn2real")[0].info.status == "FAILED"

    assert main(command) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if line[0] == "["] == [
        "[4/5] Add noise for =noisy, seed 0",
        "[5/5] =noisy, seed 0",
    ]
    assert [row["mix"] for row in read_results("out")] == ["'=noisy", "<b>few"]
    assert "<b>few" not in Path("out/report.html").read_text(encoding="utf-8")
    clean, noisy = (
        json.loads(next(Path("out/steps").glob(f"{kind}*/done.json")).read_text()) for kind in ("aug", "noisy")
    )
    assert noisy["result"]["noise"] == pytest.approx(1.5 * clean["result"]["noise"], rel=0.03)

    # Superseded runs are detached from the parent, and reattached when the change is reverted.
    original_run_ids = {run.info.run_id for run in get_study_runs("syn2real")[1]}
    sources["=noisy"]["by"] = 0.2
    assert main(write_study(small_chips, sources=sources, mixes=["=noisy", "<b>few"])) == 0
    changed_run_ids = {run.info.run_id for run in get_study_runs("syn2real")[1]}
    assert (len(changed_run_ids), len(original_run_ids & changed_run_ids)) == (2, 1)
    sources["=noisy"]["by"] = 0.5
    assert main(write_study(small_chips, sources=sources, mixes=["=noisy", "<b>few"])) == 0
    assert {run.info.run_id for run in get_study_runs("syn2real")[1]} == original_run_ids


def test_study_without_test_split_is_rejected_before_generator_training(run_expecting_error):
    command = write_study("simulated", sources={"inpainted": {"make": "generated"}}, mixes=["real+inpainted"])
    for _ in range(2):
        assert "mine.yaml: the test split contains no objects" in run_expecting_error(*command)
    assert [path.name.partition("-")[0] for path in Path("out/steps").iterdir()] == ["data"]


def test_arms_with_different_synthetic_fractions_reuse_baseline(small_chips):
    arms = {"a third": {}, "most": {"detector.synthetic_share": 0.8}, "few": {"dataset.train_objects": 3}}
    sources = {"inpainted": {"make": "generated", "count": 4}}
    assert main(write_study(small_chips, sources=sources, mixes=["real", "real+inpainted"], arms=arms)) == 0
    rows = read_results("out")
    assert [row["arm"] for row in rows] == ["a third", "a third", "most", "most", "few", "few"]
    assert Path("out/report.html").read_text(encoding="utf-8").count("<figcaption>Gain against the number") == 1
    assert rows[0]["run_id"] == rows[2]["run_id"]
    assert rows[1]["run_id"] != rows[3]["run_id"]


def test_generators_are_compared_per_class_and_on_suim(chips, suim):
    sources = {
        "GAN": {"make": "generated", "count": 4, "generator": {"network": "dcgan", "steps": 1, "channels": [8, 16]}}
    }
    assert (
        main(write_study(chips, sources=sources, compare="GAN", classes=["cone", "cylinder"], optical=str(suim))) == 0
    )
    metrics_by_subject = {
        run.data.tags["class"]: run.data.metrics for run in get_study_runs("syn2real")[1] if "class" in run.data.tags
    }
    has_orr = {subject: "quality/orr" in metrics for subject, metrics in metrics_by_subject.items()}
    assert has_orr == {"cone": True, "cylinder": True, "SUIM": False}
    assert len({metrics["quality/noise_real"] for metrics in metrics_by_subject.values()}) == 3
    assert "<h3>SUIM</h3>" in Path("out/report.html").read_text(encoding="utf-8")


def test_killed_parallel_study_resumes_from_checkpoint(small_chips):
    arguments = [*write_study(small_chips, mixes=["real"]), "--detector.steps", "24", "--detector.batch_size", "1"]
    command = Command(*arguments, "--jobs", "2")
    command.wait_until(lambda: list(Path("out").glob("steps/*/detector/last.ckpt")))
    command.process.kill()  # the parent only, not its process group
    command.wait()
    with pytest.raises(ProcessLookupError):  # the workers exit with their parent
        for _ in range(300):
            os.killpg(command.process.pid, 0)
            time.sleep(0.1)
    assert "Continuing the detector from step" in run_successfully(*arguments)
    assert [row["steps"] for row in read_results("out")] == ["24"]
    assert [run.info.status for run in get_study_runs("syn2real")[1]] == ["FINISHED"]
