"""Assigns scenes to splits that share no seabed, selects subsets, and checks for data leakage.

Everything here is deterministic: no random seed affects a split or a subset.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from syn2real.config import DatasetSettings, Split
from syn2real.datasets.formats.parsing import normalize_class_name
from syn2real.errors import InputError
from syn2real.files import hash_value
from syn2real.structures.scenes import SPLITS, Instance, Scene, SceneCollection, count_objects


def assign_splits(scenes: list[Scene], validation_fraction: float, test_fraction: float) -> None:
    """Assign whole groups, largest first, each to the split that is furthest below its target fraction.

    Groups with objects are balanced by object count, and the others by scene count.

    Args:
        scenes: `split` is set in place. A group that already has a test scene is assigned entirely to test.
        validation_fraction: The target fraction for validation, from 0 to 1.
        test_fraction: The target fraction for test. Training receives the remainder.
    """
    requested_fractions: dict[Split, float] = {
        "train": 1 - validation_fraction - test_fraction,
        "validation": validation_fraction,
        "test": test_fraction,
    }
    fractions = {split: fraction for split, fraction in requested_fractions.items() if fraction > 0}
    test_group_ids = {scene.group for scene in scenes if scene.split == "test"}
    for scene in scenes:
        if scene.group in test_group_ids:
            scene.split = "test"
    groups = _group_scenes([scene for scene in scenes if scene.group not in test_group_ids])
    ranked_groups = sorted(((_measure_group(group), group) for group in groups), key=lambda pair: pair[0], reverse=True)
    remaining_labeled_groups = sum(object_count > 0 for (object_count, _, _), _ in ranked_groups)
    object_totals, scene_totals = dict.fromkeys(fractions, 0), dict.fromkeys(fractions, 0)
    for (object_count, scene_count, _), group in ranked_groups:
        totals, increment = (object_totals, object_count) if object_count else (scene_totals, scene_count)
        # Every split needs objects, so the last groups with objects are reserved for the splits that have none.
        empty_splits = [split for split in fractions if not object_totals[split]]
        is_reserved = object_count and remaining_labeled_groups <= len(empty_splits)
        candidate_splits = empty_splits if is_reserved else list(fractions)
        # The Sainte-Laguë method, which is not biased against small fractions.
        target_split = min(candidate_splits, key=lambda split: (totals[split] + increment / 2) / fractions[split])
        object_totals[target_split] += object_count
        scene_totals[target_split] += scene_count
        remaining_labeled_groups -= object_count > 0
        for scene in group:
            scene.split = target_split


def has_named_splits(scenes: list[Scene]) -> bool:
    """Return whether the sources specify both train and another split. CVAT names every export `train`.

    Args:
        scenes: Those already assigned to the test split are ignored.
    """
    named_splits = {scene.named_split for scene in scenes if scene.split != "test"}
    return "train" in named_splits and bool(named_splits & {"validation", "test"})


def keep_named_splits(scenes: list[Scene], validation_fraction: float, test_fraction: float) -> list[str]:
    """Apply the splits that the sources specify. A group that spans several moves to the one with most of its objects.

    Args:
        scenes: `split` is set in place. A group that already has a test scene is assigned entirely to test.
        validation_fraction: The fraction of the training scenes to reassign if validation has no objects.
        test_fraction: The fraction of the training scenes to reassign if test has no scenes.

    Returns:
        A warning for each moved scene, and one if the validation split was reassigned.
    """
    warnings = []
    for group in _group_scenes(scenes):
        by_split = {split: [scene for scene in group if scene.named_split == split] for split in SPLITS}
        target_split = max(SPLITS, key=lambda split: (count_objects(by_split[split]), len(by_split[split])))
        if test_scenes := [scene for scene in group if scene.split == "test"]:
            target_split = "test"
        for scene in group:
            if scene.named_split not in (None, target_split) and scene.split != "test":
                overlapping_path = (test_scenes or by_split[target_split])[0].path
                warnings.append(
                    f"{scene.path}: moved from {scene.named_split} to {target_split}, "
                    f"since it shares seabed with {overlapping_path}"
                )
            scene.split = target_split
    has_validation = any(scene.split == "validation" and scene.instances for scene in scenes)
    has_test = any(scene.split == "test" for scene in scenes)
    assignable_scenes = [
        scene for scene in scenes if scene.split == "train" or (scene.split == "validation" and not has_validation)
    ]
    assign_splits(assignable_scenes, 0 if has_validation else validation_fraction, 0 if has_test else test_fraction)
    if not has_validation:
        warnings.append("The validation split had no objects, so it was assigned from the training scenes")
    return warnings


def split_into_two_folds(scenes: list[Scene]) -> tuple[list[Scene], list[Scene]]:
    """Partition scenes into two folds with similar scene counts that share no seabed.

    Args:
        scenes: Each with its `group` set. Labels are ignored.
    """
    folds: tuple[list[Scene], list[Scene]] = [], []
    for group in sorted(_group_scenes(scenes), key=len, reverse=True):
        min(folds, key=len).extend(group)
    return folds


def select_subset(dataset: SceneCollection, settings: DatasetSettings) -> SceneCollection:
    """Restrict a dataset to one class, or to a maximum number of objects per class.

    Args:
        dataset: Not modified.
        settings: `only_class`, `train_objects` and `test_objects` are applied if set.
    """
    if settings.only_class is not None:
        dataset = _select_class(dataset, settings.only_class)
    for split, max_per_class in (("train", settings.train_objects), ("test", settings.test_objects)):
        if max_per_class:
            dataset = _limit_object_count(
                dataset, split, max_per_class, settings.subset_seed if split == "train" else None
            )
    return dataset


def subsample_evenly[T](elements: list[T], max_count: int) -> list[T]:
    """Select elements at evenly spaced indices, in their original order.

    Args:
        elements: Returned unchanged if there are at most `max_count`.
        max_count: The maximum length of the result.
    """
    if len(elements) <= max_count:
        return elements
    return [elements[index * len(elements) // max_count] for index in range(max_count)]


def get_training_scenes(dataset: SceneCollection) -> dict[str, str]:
    """Return digest -> file name for the training split, which models and synthetic datasets store as provenance.

    Args:
        dataset: A real dataset with its splits assigned.
    """
    return {scene.digest: scene.path.name for scene in dataset.get_split("train")}


def check_data_leakage(artifact_name: object, source_scenes: dict[str, str], dataset: SceneCollection) -> None:
    """Raise `InputError` unless an artifact was derived only from a dataset's training split.

    Args:
        artifact_name: The model or synthetic dataset to name in the error.
        source_scenes: Digest -> file name of the scenes that it was derived from. Scenes that are not in `dataset`
            are rejected too, since they might overlap held-out ones.
        dataset: The real dataset.
    """
    split_by_digest = {scene.digest: scene.split for scene in dataset.scenes}
    for digest, name in source_scenes.items():
        if (split := split_by_digest.get(digest, "train")) != "train":
            raise InputError(f"{artifact_name}: would leak {name}, a {split} scene of {dataset.directory}")
    for digest, name in source_scenes.items():
        if digest not in split_by_digest:
            raise InputError(
                f"{artifact_name}: was derived from {name}, which is not in {dataset.directory}, "
                "so it might leak held-out seabed"
            )


def check_scenes_unseen(
    model_name: object, source_scenes: dict[str, str], dataset: SceneCollection, scenes: list[Scene]
) -> None:
    """Raise `InputError` if a scene is in the same group as one of a model's training scenes.

    Args:
        model_name: The model to name in the error.
        source_scenes: Digest -> file name of its training scenes.
        dataset: Supplies the group of each digest.
        scenes: The scenes of `dataset` that will be evaluated.
    """
    training_group_ids = {scene.group for scene in dataset.scenes if scene.digest in source_scenes}
    for scene in scenes:
        if scene.group in training_group_ids:
            raise InputError(
                f"{scene.path.name}: {model_name} was trained on this seabed, so its metrics would be biased"
            )


def check_holdout_unseen(model_name: object, source_scenes: dict[str, str], dataset: SceneCollection) -> None:
    """Raise `InputError` if a model was trained on seabed from a dataset's validation or test split.

    Args:
        model_name: The model, or the synthetic dataset that it generated, to name in the error.
        source_scenes: Digest -> file name of its training scenes. These may include scenes from other datasets.
        dataset: The real dataset that it will be used with.
    """
    held_out_scenes = dataset.get_split("validation") + dataset.get_split("test")
    check_scenes_unseen(model_name, source_scenes, dataset, held_out_scenes)


def _group_scenes(scenes: list[Scene]) -> list[list[Scene]]:
    """Partition scenes by `group`, in order of first appearance."""
    groups: dict[int, list[Scene]] = defaultdict(list)
    for scene in scenes:
        groups[scene.group].append(scene)
    return list(groups.values())


def _measure_group(group: list[Scene]) -> tuple[int, int, str]:
    """Return the object and scene counts without duplicates, and a content hash that breaks ties."""
    unique_scenes = [scene for scene in group if not scene.is_copy]
    return count_objects(unique_scenes), len(unique_scenes), hash_value(sorted(scene.digest for scene in group))


def _get_counted_instances(dataset: SceneCollection, scene: Scene) -> list[Instance]:
    """A chip or a photograph counts only as its first instance."""
    return scene.instances[:1] if dataset.is_chips or dataset.is_optical else scene.instances


def _select_class(dataset: SceneCollection, class_name: str) -> SceneCollection:
    equal_names = (name for name in dataset.classes if normalize_class_name(name) == normalize_class_name(class_name))
    class_name = class_name if class_name in dataset.classes else next(equal_names, class_name)
    if class_name not in dataset.classes:
        raise InputError(f"dataset.only_class: there is no class {class_name}, only {', '.join(dataset.classes)}")
    scenes = [
        replace(scene, instances=[instance for instance in scene.instances if instance.label == class_name])
        for scene in dataset.scenes
        if not (dataset.is_chips or dataset.is_optical)
        or all(instance.label == class_name for instance in _get_counted_instances(dataset, scene))
    ]
    return replace(dataset, classes=[class_name], scenes=scenes)


def _limit_object_count(dataset: SceneCollection, split: str, max_per_class: int, seed: int | None) -> SceneCollection:
    """Drop whole scenes, since an object whose label was removed would be learned as background."""
    class_counts, dropped_paths = Counter[str](), set()
    # Sorting by digest is a deterministic shuffle.
    for scene in sorted(dataset.scenes, key=lambda scene: hash_value([seed, scene.digest]) if seed else scene.digest):
        if scene.split == split and not scene.is_copy:
            new_counts = class_counts + Counter(instance.label for instance in _get_counted_instances(dataset, scene))
            if max(new_counts.values(), default=0) > max_per_class:
                dropped_paths.add(scene.path)
            else:
                class_counts = new_counts
    return replace(dataset, scenes=[scene for scene in dataset.scenes if scene.path not in dropped_paths])
