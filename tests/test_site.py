import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import load_flat_weights, read_csv_rows
from hypothesis import given
from hypothesis import strategies as st

import syn2real
from syn2real.cli import main
from syn2real.commands import detector_evaluation, training_job
from syn2real.commands.adaptation import read_site
from syn2real.config import Settings
from syn2real.datamodules import MixedDataModule
from syn2real.datasets.images import read_grayscale, write_png
from syn2real.datasets.simulated import write_simulated_dataset
from syn2real.datasets.splits import get_training_scenes, split_into_two_folds, subsample_evenly
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.models.generation import generate_copy_paste
from syn2real.structures.boxes import to_pixel_window
from syn2real.structures.scenes import BACKGROUND_LABELS, Instance, Scene, SceneCollection
from syn2real.studies import steps
from syn2real.synthesis.backgrounds import erase_regions, write_backgrounds
from syn2real.synthesis.placement import sample_placement
from syn2real.tracking.registry import load_checkpoint
from syn2real.transforms.patches import PatchSampler
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler

SMALL_SETTINGS = {
    "detector.network": "small",  # `dense` trains on a site in one stage, with no control to fine-tune
    "detector.backbone": "test_resnet",
    "detector.steps": 1,
    "detector.look_once": True,
    "generator.steps": 1,
    "generator.channels": [8],
}
SUSPECT_SCORE = 0.34  # the nearly untrained control scores the site from about 0.22 to 0.39
ADAPTATION_OPTIONS = [
    *(f"--{name}={value}" for name, value in SMALL_SETTINGS.items()),
    f"--adaptation.suspect_score={SUSPECT_SCORE}",
    "--dataset.simulated_scenes=5",
    "--preset=smoke",
]
coordinates = st.integers(-5, 45)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return syn2real.prepare("simulated", tmp_path_factory.mktemp("dataset"), preset="smoke")


@pytest.fixture
def dataset(dataset_directory):
    return open_dataset(dataset_directory)


@pytest.fixture(scope="module")
def adapted_working_directory(tmp_path_factory):
    """The working directory of one `run --site`, with the site in `new survey` and the results in `out`."""
    working_directory = tmp_path_factory.mktemp("adapted")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        patch.setattr(training_job, "VALIDATION_COUNT", 1)
        write_simulated_dataset(Path("new survey"), 3, seed=1)
        assert main(["run", "simulated", "--site", "new survey", "--out", "out", *ADAPTATION_OPTIONS]) == 0
    return working_directory


@given(st.lists(st.tuples(coordinates, coordinates, st.integers(1, 50), st.integers(1, 50)), max_size=6))
def test_erase_regions_replaces_all_box_pixels_and_no_others(rectangles):
    boxes, pixels = (
        [(x, y, x + width, y + height) for x, y, width, height in rectangles],
        np.full((40, 40), 50, np.uint8),
    )
    for box in boxes:
        x0, y0, x1, y1 = to_pixel_window(box, (40, 40))
        pixels[y0:y1, x0:x1] = 255
    result, erased_mask = erase_regions(pixels, boxes)
    assert (erased_mask == (pixels == 255)).all()
    assert (result == (0 if erased_mask.all() else 50)).all()


def test_erase_regions_preserves_range_gain():
    ramp = np.tile(np.arange(60, dtype=np.uint8), (50, 1))
    assert (erase_regions(ramp, [(10, 0, 30, 12), (20, 10, 50, 20)])[0] == ramp).all()


@pytest.mark.parametrize("is_waterfall", [True, False])
def test_write_backgrounds_erases_candidates_and_keeps_weak_contacts_as_clutter(is_waterfall):
    image, contacts = np.full((100, 400), 60, np.uint8), []
    for x, score, level in ((30, 0.9, 255), (195, 0.5, 255), (330, 0.2, 255), (260, 0.1, 120), (100, 0.02, 60)):
        image[40:52, x : x + 12] = level
        contacts.append(Instance((x, 40, x + 12, 52), "a", score=score))
    write_png(Path("a.png"), image)
    scene = Scene(Path("a.png"), (400, 100), contacts, "digest", is_waterfall=is_waterfall)
    views = write_backgrounds(scene, PreprocessingConfig(0.5), 0.2, Path("seabed"))
    assert [read_grayscale(view.path).max() for view in views] == [120, 60][: 1 + is_waterfall]
    assert [read_grayscale(view.path)[int(y), int(x)] for view in views for x, y in view.clutter] == [120]


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 20))
def test_folds_have_disjoint_groups_and_subsample_has_distinct_scenes(groups, max_count):
    scenes = [Scene(Path(str(index)), (1, 1), group=group) for index, group in enumerate(groups)]
    first, second = split_into_two_folds(scenes)
    assert len(first) + len(second) == len(scenes)
    assert not {scene.group for scene in first} & {scene.group for scene in second}
    assert abs(len(first) - len(second)) <= max(map(groups.count, groups))
    assert len({scene.path for scene in subsample_evenly(scenes, max_count)}) == min(max_count, len(scenes))


def create_training_sampler(dataset):
    return SceneSampler(dataset.get_split("train"), PreprocessingConfig(1.0, True))


def create_flat_site(dataset):
    """Return a site with one uniform image, whose only clutter is a dark line."""
    pixels = np.full((400, 400), 100, np.uint8)
    pixels[200, 195:205] = 0
    write_png(Path("flat.png"), pixels)
    scene = Scene(Path("flat.png"), (400, 400), background="site", clutter=[(200, 200)])
    return SceneCollection(
        dataset.classes, [scene], source_scenes=get_training_scenes(dataset), provenance={"labels": BACKGROUND_LABELS}
    )


def test_site_backgrounds_provide_fraction_of_negative_chips(dataset, monkeypatch):
    monkeypatch.setattr("syn2real.datamodules.chips.apply_photometric_augmentation", lambda chip, *_: chip)
    datamodule = MixedDataModule(dataset, 4, synthetic=[create_flat_site(dataset)], synthetic_fraction=0.5)
    datamodule.build_datasets(replace(datamodule.fit_input_spec("detection"), preprocessing=PreprocessingConfig(1.0)))
    examples = [datamodule.train_dataset[index] for index in range(400)]
    site_examples = [(chip, target) for chip, target in examples if chip.mode()[0].min() > 98]
    site_examples = [(chip, target) for chip, target in site_examples if (chip == 100).float().mean() > 0.9]
    assert len(site_examples) == pytest.approx(400 * 0.45 * 0.6, abs=25)
    assert not any(len(target["boxes"]) for _, target in site_examples)
    assert np.mean([chip.min() < 70 for chip, _ in site_examples]) > 0.5  # most are centered on the clutter


def test_copy_paste_preserves_object_contrast_on_site_backgrounds(dataset, monkeypatch):
    monkeypatch.setattr("syn2real.synthesis.placement.HARD_CASE_FRACTION", 0)
    samples = list(generate_copy_paste(create_training_sampler(dataset), create_flat_site(dataset), 40, 0))
    assert {sample.background for sample in samples} == {"site"}
    for sample in samples:
        (instance,) = sample.instances
        object_pixels = sample.pixels[instance.mask.to_array((0, 0, *sample.pixels.shape[::-1]))]
        assert object_pixels.min() < 50 < 120 < object_pixels.max()
        assert np.median(sample.pixels) == 100


@pytest.mark.parametrize("side_px", [8, 30])
def test_copy_paste_never_falls_back_to_training_backgrounds_for_small_site(dataset, side_px):
    write_png(Path("small.png"), np.full((side_px, side_px), 100, np.uint8))
    site = replace(create_flat_site(dataset), scenes=[Scene(Path("small.png"), (side_px, side_px), background="site")])
    samples = generate_copy_paste(create_training_sampler(dataset), site, 20, 0)
    if side_px == 8:
        with pytest.raises(InputError, match="too small or too dark"):
            next(samples)
    else:
        assert {sample.background for sample in samples} == {"site"}


def test_placement_favors_site_clutter(dataset, monkeypatch):
    sampler = create_training_sampler(dataset)
    patch_sampler, site = PatchSampler(sampler, (64, 32), True), create_flat_site(dataset)

    def count_placements_near_clutter():
        placements = (
            sample_placement(patch_sampler, np.random.default_rng(seed), sampler.create_synthetic_sampler(site))
            for seed in range(200)
        )
        return sum(not placement.patch.pixels.all() for placement in placements)

    targeted_count = count_placements_near_clutter()
    monkeypatch.setattr("syn2real.synthesis.placement.CLUTTER_FRACTION", 0)
    assert targeted_count > 3 * count_placements_near_clutter()


@pytest.mark.parametrize("hard_case", ["first return", "truncated", "faint"])
def test_hard_cases_differ_from_default_placements(dataset, monkeypatch, hard_case):
    pixels = np.full((1000, 300), 100, np.uint8)
    pixels[:, :40] = 5
    write_png(Path("side.png"), pixels)
    site = replace(create_flat_site(dataset), scenes=[Scene(Path("side.png"), (300, 1000), range_span=(0, 1))])

    def generate_examples(hard_case_fraction):
        monkeypatch.setattr("syn2real.synthesis.placement.HARD_CASE_FRACTION", hard_case_fraction)
        return [
            (sample.pixels, sample.instances[0])
            for sample in generate_copy_paste(create_training_sampler(dataset), site, 30, 0)
        ]

    monkeypatch.setattr("syn2real.synthesis.placement.HARD_CASE_PROBABILITIES", {hard_case: 1})
    compute_statistic, max_ratio = {
        "first return": (lambda image, instance: instance.box[0] - (image[0] == 5).sum(), 0.2),
        "truncated": (lambda image, instance: min(instance.box[1], len(image) - instance.box[3]), 0.05),
        "faint": (lambda image, instance: np.abs(image[:, image[0] == 100] - 100.0).sum(), 0.6),
    }[hard_case]
    hard_median, baseline_median = (
        np.median([abs(compute_statistic(*example)) for example in generate_examples(hard_case_fraction)])
        for hard_case_fraction in (1, 0)
    )
    assert hard_median < max_ratio * baseline_median


def test_run_adapts_from_control_and_inpaints_site_backgrounds(adapted_working_directory, monkeypatch):
    monkeypatch.chdir(adapted_working_directory)
    detector, control = (
        load_checkpoint(f"models:/{name}@best", "detector") for name in ("detector", "detector-control")
    )
    site_digests = {
        scene.digest for scene in read_site([Path("new survey")], open_dataset(Path("out/dataset")), Settings(), Path())
    }
    assert (set(detector.metadata.site_scenes), control.metadata.site_scenes, len(site_digests)) == (
        site_digests,
        {},
        3,
    )
    synthetic_scenes, site_scenes = (open_dataset(Path("out", name)).scenes for name in ("synthetic", "site"))
    assert (len(synthetic_scenes), len(site_scenes)) == (8, 6)  # two sides of each site image
    assert {scene.background for scene in synthetic_scenes} <= site_digests
    assert not any(scene.instances for scene in site_scenes)  # the site's label files are ignored
    assert (detector.metadata.started_from, detector.step) == (control.metadata.run_id, 2)
    assert not torch.equal(load_flat_weights(detector.name), load_flat_weights(control.name))
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("3 unlabelled images", "after the control's 1", "<th>control</th>"))


def test_suspects_csv_lists_exactly_the_contacts_at_or_above_suspect_score(adapted_working_directory):
    control = syn2real.load_model(adapted_working_directory / "out/control/detector.ckpt")
    dataset = open_dataset(adapted_working_directory / "out/dataset")
    site_scenes = read_site([adapted_working_directory / "new survey"], dataset, Settings(), Path())
    predictions = detector_evaluation.predict_scenes(control, site_scenes, with_masks=False)
    scores = [instance.score for scene in predictions for instance in scene.instances]
    expected_scores = sorted(score for score in scores if score >= SUSPECT_SCORE)
    assert 0 < len(expected_scores) < len(scores), "the control must have contacts on both sides of SUSPECT_SCORE"

    listed_scores = sorted(
        float(row["score"]) for row in read_csv_rows(adapted_working_directory / "out/site/suspects.csv")
    )
    assert listed_scores == pytest.approx(expected_scores, abs=1e-5)
    assert listed_scores[0] >= SUSPECT_SCORE


def test_adaptation_starts_from_control_weights(adapted_working_directory):
    before, after = (
        load_checkpoint(adapted_working_directory / f"{name}/detector.ckpt", None) for name in ("out/control", "out")
    )
    counter_key = "network.backbone.smooth.1.num_batches_tracked"
    assert [checkpoint.content["state_dict"][counter_key] for checkpoint in (before, after)] == [1, 3]


def test_adapted_weights_are_mean_of_control_and_trained_weights(adapted_working_directory):
    control, trained, final = (
        load_flat_weights(adapted_working_directory / "out" / name)
        for name in ("control/detector.ckpt", "detector/last.ckpt", "detector.ckpt")
    )
    is_parameter = (trained - control).abs() < 1  # excludes the batch counters
    assert is_parameter.any()
    assert not torch.allclose(final[is_parameter], trained[is_parameter], atol=1e-5)
    assert torch.allclose(final[is_parameter], (control + trained)[is_parameter] / 2, atol=1e-5)


def test_run_rejects_different_site_in_finished_output_directory(
    adapted_working_directory, monkeypatch, run_expecting_error
):
    monkeypatch.chdir(adapted_working_directory)
    command = ["run", "out/dataset", "--out", "out", *ADAPTATION_OPTIONS]
    assert "different site;" in run_expecting_error(*command, "--site", "new survey/simulated_00000.png")


@pytest.mark.parametrize(("control_advantage", "is_control_better"), [(0.2, True), (0, False)])
def test_report_states_whether_control_scored_higher(adapted_working_directory, control_advantage, is_control_better):
    output_directory = shutil.copytree(adapted_working_directory / "out", "out")
    control, detector = (load_checkpoint(f"{output_directory}/{name}detector.ckpt", None) for name in ("control/", ""))
    control.metadata = replace(control.metadata, scores=detector.metadata.scores)
    control.metadata.scores["validation"]["metrics"]["pd_1"] += control_advantage
    control.write(Path(control.name))
    page = syn2real.report(output_directory).read_text(encoding="utf-8")
    assert ("adapting hurt:</b> Pd at 1" in page, "no worse than" in page) == (is_control_better, not is_control_better)


def test_read_site_excludes_labeled_duplicate_and_validation_images(dataset, adapted_working_directory):
    site = Path(shutil.copytree(adapted_working_directory / "new survey", "site"))
    shutil.copy(dataset.get_split("train")[0].path, site / "trained.png")
    write_png(site / "flipped validation.png", read_grayscale(dataset.get_split("validation")[0].path)[::-1])
    shutil.copy(site / "simulated_00000.png", site / "simulated_00000 copy.png")
    groups = [scene.group for scene in dataset.scenes]
    assert sorted(scene.path.stem[:15] for scene in read_site([site], dataset, Settings(), Path())) == [
        f"simulated_0000{index}" for index in range(3)
    ]
    assert [scene.group for scene in dataset.scenes] == groups


def test_run_rejects_invalid_site_before_training(dataset, run_expecting_error):
    command = ["run", dataset.directory, "--out", "out", "--preset", "smoke", "--site"]
    Path("truncated.png").write_bytes(dataset.scenes[0].path.read_bytes()[:2000])
    assert "missing: no such file or directory" in run_expecting_error(*command, "missing")
    assert "truncated.png: cannot read" in run_expecting_error(*command, "truncated.png")
    assert "every image is a labelled one" in run_expecting_error(*command, dataset.directory)
    assert not Path("mlruns").exists()


@pytest.mark.usefixtures("fast_evaluation")
def test_study_scores_each_fold_with_detector_adapted_to_other_fold(monkeypatch):
    predicted_digests = []

    def record_predict_scenes(detector, scenes):
        predicted_digests.append({scene.digest for scene in scenes})
        return detector_evaluation.predict_scenes(detector, scenes)

    monkeypatch.setattr(steps, "predict_scenes", record_predict_scenes)
    settings = SMALL_SETTINGS | {"dataset": {"simulated_scenes": 8, "test": 0.3}}
    study = {"data": "simulated", "preset": "smoke", "seeds": [0], "settings": settings, "judge_by": "pd_1"}
    study["sources"] = {"pasted": {"make": "pasted", "count": 4}}
    study["mixes"] = ["real", "real+site+pasted", "real+own site+pasted"]
    Path("study.yaml").write_text(yaml.safe_dump(study))
    report = syn2real.study("study.yaml", "out")

    def get_dependencies(title):
        (step_result,) = (result for result in step_results if result["title"] == title)
        return [Path("out/steps", name) for name in step_result["needs"]]

    step_results = [json.loads(path.read_text()) for path in Path("out/steps").glob("*/done.json")]
    fold_directories = get_dependencies("real+site+pasted, seed 0")[1:]
    assert get_dependencies("real+own site+pasted, seed 0")[1:] == fold_directories
    first, second = (
        set(load_checkpoint(directory / "detector.ckpt", None).metadata.site_scenes) for directory in fold_directories
    )
    assert first and second and not first & second
    assert predicted_digests == [second, first, first, second]
    assert [row["steps"] for row in read_csv_rows("out/results.csv")] == ["3", "3", "3", "1"]
    assert "Gain in Pd at 1" in report.read_text(encoding="utf-8")


def test_split_into_two_folds_ignores_labels(dataset):
    unlabeled = [replace(scene, instances=[]) for scene in dataset.scenes]
    expected_paths = [scene.path for scene in split_into_two_folds(dataset.scenes)[0]]
    assert 0 < len(expected_paths) < len(dataset.scenes)
    assert [scene.path for scene in split_into_two_folds(unlabeled)[0]] == expected_paths
