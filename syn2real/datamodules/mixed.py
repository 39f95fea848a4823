"""The DataModule for a detector's mix of real and synthetic data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from syn2real.config import (
    AugmentationSettings,
    DetectorSettings,
    Fraction,
    Overrides,
    SamplingSettings,
    SourceName,
    Split,
)
from syn2real.config_loading import load_settings, validate_value
from syn2real.datamodules.base import Collate, InputSpec, Task
from syn2real.datamodules.chips import ChipSampler, load_whole_image
from syn2real.datamodules.composites import CompositeSampler
from syn2real.datamodules.sampling import RandomSampleDataset, SampleFactory, ShuffledDataset
from syn2real.datamodules.sonar import SonarDataModule
from syn2real.datasets.leakage import check_holdout_content_unseen
from syn2real.datasets.splits import check_data_leakage, check_holdout_unseen
from syn2real.datasets.storage import open_synthetic_dataset
from syn2real.errors import InputError
from syn2real.files import PathLike
from syn2real.structures.scenes import SceneCollection
from syn2real.synthesis.rendering import Appearance, RenderedSource, fit_pixel_m, fit_unlabelled_scale
from syn2real.synthesis.sources import CutoutSource, ObjectSource
from syn2real.synthesis.targets import Target, read_targets
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler

UNLABELLED_CHIP_PX = 96


class MixedDataModule(SonarDataModule):
    """Real and synthetic chips for a detector. Test data is always real, and so is validation data if there are labels.

    An epoch has one example per real training object and per synthetic image. A synthetic dataset that was made from
    anything but the training split is refused.

    Args:
        directory: The real data, as for SonarDataModule.
        batch_size: Chips per batch on each device.
        synthetic: Datasets from `generate` or `label`, or the `site` directory of a run.
        sources: `rendered` and `pasted` objects, which the dense detector composites anew at every step.
        targets_file: The objects to render: a YAML file or a mesh. By default, six built-in shapes.
        synthetic_fraction: For a detector with anchors, the fraction of the object chips that are synthetic.
        use_real: If false, no real label is used. Without `sources`, training is then on the synthetic images, whole
            and unaugmented, as in the paper.
        sampling: The dense detector's `sampling` settings by name, such as `{"decoy_fraction": 0.2}`.
        augmentation: Its `augmentation` settings by name.
        options: `predict_directory`, `seed`, `dataset_settings` and `num_workers`, as for SonarDataModule.
    """

    tasks = ("detection",)

    def __init__(
        self,
        directory: PathLike | SceneCollection,
        batch_size: int = 16,
        *,
        synthetic: PathLike | Iterable[PathLike | SceneCollection] = (),
        sources: Sequence[SourceName] = (),
        targets_file: PathLike | None = None,
        synthetic_fraction: float = DetectorSettings.synthetic_share,
        use_real: bool = True,
        sampling: Overrides | None = None,
        augmentation: Overrides | None = None,
        **options: Any,
    ) -> None:
        super().__init__(directory, batch_size, **options)
        self.synthetic, self.use_real = [synthetic] if isinstance(synthetic, str | Path) else list(synthetic), use_real
        self.sources = validate_value("MixedDataModule", "sources", list[SourceName], sources)
        self.synthetic_fraction = validate_value("MixedDataModule", "synthetic_fraction", Fraction, synthetic_fraction)
        self.targets_file, self.uses_whole_images = targets_file, not (use_real or sources)
        settings = load_settings("cpu", overrides={"sampling": sampling or {}, "augmentation": augmentation or {}})
        self.sampling, self.augmentation = settings.sampling, settings.augmentation
        if self.uses_whole_images and not self.synthetic:
            raise InputError("MixedDataModule: use_real is false, and there is no synthetic dataset to train on")
        if "pasted" in sources and not use_real:
            raise InputError("detector.sources: pasted objects need real labels")
        if targets_file and "rendered" not in sources:
            raise InputError(f"{targets_file}: detector.sources does not include rendered, so it would have no effect")

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        """The objects to render."""
        return read_targets(Path(self.targets_file) if self.targets_file else None)

    @property
    def is_label_free(self) -> bool:
        """Whether nothing is fitted to the labels, not even the scale."""
        return bool(self.sources) and not self.use_real

    @cached_property
    def unlabelled_scale(self) -> tuple[PreprocessingConfig, float]:
        """If `is_label_free`, the preprocessing, and the size of a working pixel in metres."""
        preprocessing, pixel_m = fit_unlabelled_scale(self.targets, self.settings)
        # A site's dataset has the same scale, and also knows the widths of the site's images.
        stored = (dataset.provenance.get("preprocessing") for dataset, _ in self._synthetic_samplers)
        return next(map(PreprocessingConfig.from_dict, filter(None, stored)), preprocessing), pixel_m

    @property
    def object_px(self) -> float:
        """The median size of the training objects at working scale."""
        return self.settings.object_px if self.is_label_free else super().object_px

    def fit_input_spec(self, task: Task) -> InputSpec:
        """Return the InputSpec that suits the training objects.

        Args:
            task: Must be `detection`.
        """
        if not self.is_label_free:
            return super().fit_input_spec(task)
        self.check_task(task)
        chip_px = 16 * round(UNLABELLED_CHIP_PX * self.object_px / 20 / 16)
        return InputSpec(task, (chip_px, chip_px), 1, tuple(self.dataset.classes), self.unlabelled_scale[0])

    def create_composite_sampler(self, input_spec: InputSpec, seed: int) -> CompositeSampler:
        """Return the sampler of training chips and their sprites.

        Args:
            input_spec: The detector's classes, chip size and preprocessing.
            seed: Seed of the rendered objects.
        """
        assert input_spec.preprocessing
        sites, cutouts = list[SceneSampler](), list[ObjectSource]()
        for dataset, sampler in self._synthetic_samplers:
            if dataset.is_background:
                sites.append(sampler)
            else:
                cutouts.append(CutoutSource(sampler))
        real, appearance = None, Appearance()
        if self.use_real:
            real = self._get_scene_sampler(input_spec, "train")
            real_cutouts = CutoutSource(real)
            cutouts += [real_cutouts] if "pasted" in self.sources else []
            appearance = Appearance.from_cutouts(real_cutouts) if "rendered" in self.sources else appearance
        elif not sites:
            if not (empty_scenes := [scene for scene in self.dataset.get_split("train") if not scene.instances]):
                raise InputError(
                    f"{self.dataset.directory}: with no real objects, training needs a site or empty scenes"
                )
            real = SceneSampler(empty_scenes, input_spec.preprocessing)
        sources = [(source, 1 / len(cutouts)) for source in cutouts]
        if "rendered" in self.sources:
            if not input_spec.preprocessing.has_fixed_shadow_direction:
                raise InputError(
                    f"{self.dataset.directory}: rendered objects need side-scan waterfalls; see dataset.waterfall"
                )
            sources.append(
                (
                    RenderedSource(self.targets, self._get_rendering_pixel_m(appearance), appearance, seed),
                    self.sampling.rendered_weight,
                )
            )
        return CompositeSampler(input_spec, real, tuple(sites), tuple(sources), self.sampling, self.augmentation)

    def _get_rendering_pixel_m(self, appearance: Appearance) -> float:
        """A user's targets keep their size in metres where the scale is known. Otherwise they follow the labels."""
        if self.is_label_free:
            return self.unlabelled_scale[1]
        known_pixel_m = self.targets_file and self.train_sampler.get_pixel_m(self.settings.metres_per_px)
        return known_pixel_m or fit_pixel_m(self.targets, appearance, self.object_px)

    def _create_dataset(self, input_spec: InputSpec, split: Split, seed: int) -> Any:
        if self.sources and not input_spec.is_composited:
            raise InputError(
                "detector.sources: only the dense MaskRCNN composites objects; `generate` writes them for others"
            )
        is_composited = input_spec.is_composited and not self.uses_whole_images
        if not is_composited and (self.sampling, self.augmentation) != (SamplingSettings(), AugmentationSettings()):
            raise InputError("sampling, augmentation: these settings apply only to the dense detector's chips")
        if split != "train" and not self.is_label_free:
            return super()._create_dataset(replace(input_spec, is_composited=is_composited), split, seed)
        synthetic = self._synthetic_samplers
        for dataset, _ in synthetic:
            # The compositor treats a rendered shape as an object of unknown class.
            is_class_free = (
                dataset.provenance.get("labels") == "rendered" and input_spec.is_composited and self.use_real
            )
            if not is_class_free and (
                unknown := [name for name in dataset.classes if name not in self.dataset.classes]
            ):
                raise InputError(f"{dataset.directory}: class {unknown[0]} is not in {self.dataset.directory}")
        object_count = len(self.train_sampler.objects) if self.use_real else 0
        epoch_size = object_count + sum(len(sampler.views) for _, sampler in synthetic) or self.batch_size
        if self.uses_whole_images:
            whole_images: list[SampleFactory] = [
                partial(load_whole_image, sampler, view, list(input_spec.classes))
                for _, sampler in synthetic
                for view in sampler.views
            ]
            return ShuffledDataset(whole_images, seed)
        if input_spec.is_composited:
            seed += 2**32 * (split != "train")  # beyond any training seed
            return RandomSampleDataset(self.create_composite_sampler(input_spec, seed), seed, epoch_size)
        chips = replace(
            ChipSampler.from_input_spec(self._get_scene_sampler(input_spec, split), input_spec),
            synthetic=tuple(sampler for dataset, sampler in synthetic if not dataset.is_background),
            synthetic_fraction=self.synthetic_fraction,
            sites=tuple(sampler for dataset, sampler in synthetic if dataset.is_background),
        )
        return RandomSampleDataset(chips, seed, epoch_size)

    def _get_collate(self, input_spec: InputSpec) -> Collate:
        return list if self.uses_whole_images else super()._get_collate(input_spec)

    @cached_property
    def _synthetic_samplers(self) -> list[tuple[SceneCollection, SceneSampler]]:
        datasets = [
            source if isinstance(source, SceneCollection) else open_synthetic_dataset(Path(source))
            for source in self.synthetic
        ]
        return [(dataset, self._create_synthetic_sampler(dataset)) for dataset in datasets]

    def _create_synthetic_sampler(self, synthetic: SceneCollection) -> SceneSampler:
        check_data_leakage(synthetic.directory, synthetic.source_scenes or {}, self.dataset)
        check_holdout_unseen(synthetic.directory, synthetic.provenance.get("inherited", {}), self.dataset)
        check_holdout_content_unseen(synthetic.directory, synthetic.inherited_hashes, self.dataset)
        if synthetic.provenance.get("labels") == "none":
            raise InputError(f"{synthetic.directory}: has no labels yet; run `syn2real label` on it")
        sampler = SceneSampler(
            synthetic.scenes, PreprocessingConfig(self.object_px / (synthetic.object_px or self.object_px))
        )
        if not (self.uses_whole_images or sampler.objects or synthetic.is_background):
            raise InputError(f"{synthetic.directory}: contains no synthetic objects")
        return sampler
