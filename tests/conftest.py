import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import SMOKE_STUDY
from hypothesis import settings
from PIL import Image
from speedups import (
    SIMULATION_CACHE_VARIABLE,
    STORE_TEMPLATE_VARIABLE,
    copy_stores_from_template,
    reduce_evaluation,
    reuse_simulated_datasets,
)

import syn2real
from syn2real.cli import main
from syn2real.commands import training_job
from syn2real.datasets.images import write_png
from syn2real.sonar.simulator import simulate_scene
from syn2real.training.callbacks import FaultTolerantCheckpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.pop("MLFLOW_TRACKING_URI", None)  # tests must never write to a developer's real store

# These xdist groups are scheduled first, so that no worker starts a long group while the others finish.
SLOW_GROUPS = ["smoke_study", "test_faults", "test_run", "test_ranks", "test_study", "test_store", "test_cluster"]


def get_xdist_group(item):
    """Tests that use the smoke study share a group, so that it is built once. Other tests are grouped by module."""
    return "smoke_study" if "smoke_study_directory" in item.fixturenames else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_xdist_group(item)))
    ranks_by_group = {group: rank for rank, group in enumerate(SLOW_GROUPS)}
    items.sort(key=lambda item: ranks_by_group.get(get_xdist_group(item), len(SLOW_GROUPS)))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in `tmp_path`, and delete its weight files afterwards. They would total several gigabytes."""
    monkeypatch.chdir(tmp_path)
    yield
    for path in [*tmp_path.rglob("*.ckpt"), *tmp_path.rglob("*.pth")]:
        if path.is_file():
            path.unlink()


@pytest.fixture(autouse=True)
def validate_once(monkeypatch):
    """Validation dominates the time of a short run. This does not affect session fixtures or subprocesses."""
    monkeypatch.setattr(training_job, "VALIDATION_COUNT", 1)


@pytest.fixture
def fast_evaluation(monkeypatch):
    """For tests that do not compare detections or validation losses with those of the smoke run."""
    reduce_evaluation(monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def reuse_stores_and_simulations(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(STORE_TEMPLATE_VARIABLE, str(tmp_path_factory.mktemp("empty_store") / "mlflow.db"))
        copy_stores_from_template(patch)
        # xdist's workers share the parent of their temporary directories.
        root = tmp_path_factory.getbasetemp()
        patch.setenv(
            SIMULATION_CACHE_VARIABLE, str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "simulated")
        )
        reuse_simulated_datasets(patch)
        gc.freeze()  # otherwise each full collection visits every object of the imported libraries
        yield


@pytest.fixture(scope="session")
def smoke_run_working_directory(tmp_path_factory):
    """The working directory of one `run --preset smoke`: the results are in `first`, and the store in `mlruns`."""
    working_directory = tmp_path_factory.mktemp("path with space, é and 100%20")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        syn2real.run("simulated", "first", preset="smoke")
    return working_directory


@pytest.fixture
def smoke_run_directory(smoke_run_working_directory, use_temporary_directory, monkeypatch):
    """The smoke run's output directory. The test runs in the directory that contains the run's store."""
    monkeypatch.chdir(smoke_run_working_directory)
    return smoke_run_working_directory / "first"


@pytest.fixture(scope="session")
def smoke_study_working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        patch.setattr(training_job, "VALIDATION_COUNT", 1)
        reduce_evaluation(patch)
        assert main(["study", str(SMOKE_STUDY), "--out", "smoke"]) == 0
    return working_directory


@pytest.fixture
def smoke_study_directory(smoke_study_working_directory, use_temporary_directory, monkeypatch):
    """The smoke study's output directory. The test runs in the directory that contains the study's store."""
    monkeypatch.chdir(smoke_study_working_directory)
    return smoke_study_working_directory / "smoke"


@pytest.fixture(scope="session")
def chips(tmp_path_factory):
    """A prepared dataset of 64 px chips, with a test split."""
    options = {"simulated_scenes": 40, "test": 0.2, "chip_px": 64}
    return syn2real.prepare("simulated", tmp_path_factory.mktemp("chips"), overrides={"dataset": options})


@pytest.fixture
def suim(tmp_path):
    """Blue photographs in SUIM's layout. The masks have SUIM's defects: impure colors, and 55 extra rows."""
    rng = np.random.default_rng(0)
    mask = np.full((48 + 55, 64, 3), 3, np.uint8)
    mask[5:25, 10:40], mask[48:] = (250, 252, 9), 255
    for split, count in (("train_val", 6), ("TEST", 2)):
        for index in range(count):
            photograph = (rng.integers(0, 30, (48, 64, 3)) + np.array([20, 110, 200])).astype(np.uint8)
            for pixels, name in ((photograph, f"images/f_r_{index}_.jpg"), (mask, f"masks/f_r_{index}_.bmp")):
                (path := tmp_path / "suim" / split / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
    return tmp_path / "suim"


@pytest.fixture
def interrupt_at_step_2(monkeypatch):
    """Raise SIGINT at the start of the second training step, and restore the default number of validations."""
    original_hook = FaultTolerantCheckpoint.on_train_batch_start

    def start_batch_then_interrupt(self, trainer, *args):
        original_hook(self, trainer, *args)
        if trainer.global_step == 1:
            signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
    monkeypatch.setattr(training_job, "VALIDATION_COUNT", 4)
    monkeypatch.setattr(FaultTolerantCheckpoint, "on_train_batch_start", start_batch_then_interrupt)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def run_expecting_error(capsys):
    """A function that runs a command, asserts exit status 2 and exactly one line on stderr, and returns that line."""

    def run_command(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 2
        lines = capsys.readouterr().err.splitlines()
        (error_line,) = [line for line in lines if line and "%|" not in line]  # excludes progress bars
        return error_line

    return run_command


@pytest.fixture
def write_yolo_dataset(tmp_path):
    """A function that writes simulated scenes with YOLO boxes. `transform` may crop or rotate each image and mask."""

    def write_dataset(name="labelled", count=6, transform=lambda pixels, masks: pixels, first_seed=100):
        directory = tmp_path / name
        for index in range(count):
            scene = simulate_scene(np.random.default_rng(first_seed + index), 384, 160, objects=3)
            image, rows = transform(scene.image, scene.masks), []
            for label, mask in zip(scene.labels, scene.masks, strict=True):
                ys, xs = np.nonzero(transform(mask, scene.masks))
                if xs.size:
                    low, high = np.array([xs.min(), ys.min()]), np.array([xs.max(), ys.max()]) + 1
                    fractions = np.r_[(low + high) / 2, high - low] / np.tile(image.shape[::-1], 2)
                    rows.append(" ".join(map(str, [label, *fractions])))
            write_png(directory / f"{index}.png", np.ascontiguousarray(image))
            (directory / f"{index}.txt").write_text("\n".join(rows))
        return directory

    return write_dataset


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("SYN2REAL_TEST_DATA")
    if not directory:
        pytest.skip("SYN2REAL_TEST_DATA is not set")
    return Path(directory)
