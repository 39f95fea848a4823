"""Settings: their names, defaults and limits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, with_config

UI_PORT = 5000
DEFAULT_CONTACTS_PER_KM2 = 1200.0  # about four in 60 m x 60 m
# The defaults of `small` and `resnet50_fpn`, where they differ from those of `dense`.
ANCHOR_NETWORK_DEFAULTS = {
    "synthetic": 1000,
    "detector.steps": 1400,
    "detector.batch_size": 16,
    "detector.learning_rate": 2e-3,
    "detector.backbone": "resnet18.a1_in1k",
    "detector.look_once": False,
}
# Settings that change neither weights nor scores, so they are no part of a job's identity.
EXECUTION_SETTINGS = ("smoke", "trainer.num_workers", "trainer.compile")
# The sections that govern a kind of model's training, besides its own.
TRAINING_SECTIONS = {"generator": ("trainer",), "detector": ("trainer", "sampling", "augmentation")}

Preset = Literal["smoke", "cpu", "gpu"]
ModelKind = Literal["generator", "detector"]
SamplerName = Literal["ddim", "ddpm"]
FeatureNetworkName = Literal["timm_inception", "inception", "dinov2", "pixels"]
DetectorNetwork = Literal["dense", "small", "resnet50_fpn"]
SourceName = Literal["rendered", "pasted"]
Split = Literal["train", "validation", "test"]
ExportFormat = Literal["coco", "yolo", "onnx", "diffusers"]
Overrides = Mapping[str, Any]


def _require(predicate: Callable[[Any], object], requirement: str) -> AfterValidator:
    def validate(value: Any) -> Any:
        if not predicate(value):
            raise ValueError(f"Input should be {requirement}")
        return value

    return AfterValidator(validate)


PositiveInt = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ImageCount = Annotated[int, Field(ge=1, le=1_000_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ScoreThreshold = Annotated[float, Field(ge=0.01, le=1)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
LearningRate = Annotated[float, Field(gt=0, lt=1)]
WeightDecay = Annotated[float, Field(ge=0, le=10)]
DDIMSteps = Annotated[int, _require(lambda steps: steps > 0 and 1000 % steps == 0, "a divisor of 1000")]
ExperimentName = Annotated[str, _require(str.strip, "a non-empty name")]
ModelName = Annotated[str, _require(re.compile(r"\w[\w.-]*").fullmatch, "letters, digits, '.', '_' and '-'")]
ClassPath = Annotated[str, _require(re.compile(r"\w+(\.\w+)+").fullmatch, "a dotted path such as my_models.MyDetector")]
Channels = Annotated[
    list[int],
    _require(
        lambda widths: 0 < len(widths) <= 5 and all(w > 0 and w % 8 == 0 for w in widths), "1 to 5 multiples of 8"
    ),
]


@dataclass(frozen=True)
class DatasetSettings:
    """How images are split and scaled.

    Attributes:
        validation: Fraction of the objects held out to evaluate the detector and choose its threshold.
        test: Fraction of the objects held out from training and from choosing the threshold.
        object_px: Images are scaled so that the median box is about this many pixels square.
        waterfall: Whether images are two-sided waterfalls. By default this is detected for each image.
        simulated_scenes: Number of scenes in the source `simulated`.
        chip_px: If set, the dataset holds a square chip of this size around each object, instead of whole images.
        only_class: If set, objects of other classes are excluded.
        train_objects: If set, training uses at most this many objects of each class.
        test_objects: If set, the test split has at most this many objects of each class.
        metres_per_px: Pixel size of the labelled images, for predicting on recordings. GeoTIFFs supply their own.
        swath_m: With no labels and no `metres_per_px`, the assumed width of a plain waterfall, both sides together.
        subset_seed: If set, it changes which objects `train_objects` keeps.
    """

    validation: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    test: Annotated[float, Field(ge=0, le=0.4)] = 0.0
    object_px: Annotated[float, Field(ge=8, le=128)] = 20.0
    waterfall: bool | None = None
    simulated_scenes: Annotated[int, Field(ge=4, le=100_000)] = 160
    chip_px: Annotated[int, Field(ge=32, le=512, multiple_of=16)] | None = None
    only_class: str | None = None
    train_objects: Annotated[int, Field(ge=2)] | None = None
    test_objects: PositiveInt | None = None
    metres_per_px: Annotated[float, Field(ge=0.001, le=10)] | None = None
    swath_m: Annotated[float, Field(ge=5, le=2000)] = 60.0
    subset_seed: Seed | None = None


@dataclass(frozen=True)
class GeneratorSettings:
    """The model that generates synthetic images.

    Attributes:
        name: Name in the model registry.
        network: `painter` inpaints labelled objects into seabed. The paper's `unet` and `dcgan` make unlabelled chips.
        class_path: A custom model, as module.Class, to train instead of the built-in model for `network`.
        init_args: Additional constructor arguments for `class_path`.
        steps: Optimiser steps.
        epochs: If set, passes over the training objects, instead of `steps`.
        batch_size: Examples per step.
        learning_rate: Peak of the AdamW schedule; for a DCGAN, Adam's constant rate.
        channels: Width of each level, finest first, in multiples of 8.
        image_px: Side of the chips that `unet` and `dcgan` generate, and on which every generator is evaluated.
        sampler: Sampler for the sample grids, and the default for `generate`.
        ddim_steps: Steps of the DDIM sampler. DDPM always takes 1,000.
        weight_decay: AdamW's weight decay, for a diffusion model.
    """

    name: ModelName = "generator"
    network: Literal["painter", "unet", "dcgan"] = "painter"
    class_path: ClassPath | None = None
    init_args: dict[str, JsonValue] | None = None
    steps: PositiveInt = 2000
    epochs: PositiveInt | None = None
    batch_size: BatchSize = 16
    learning_rate: LearningRate = 2e-3
    channels: Channels = field(default_factory=lambda: [16, 32, 48])
    image_px: Annotated[int, Field(ge=32, le=512, multiple_of=32)] = 64
    sampler: SamplerName = "ddim"
    ddim_steps: DDIMSteps = 10
    weight_decay: WeightDecay = 0.01


@dataclass(frozen=True)
class DetectorSettings:
    """The Mask R-CNN.

    Attributes:
        name: Name in the model registry.
        network: `dense` has a centre heatmap, and `small` anchors. `resnet50_fpn` is the paper's, from COCO weights.
        class_path: A custom model, as module.Class, to train instead of the built-in Mask R-CNN.
        init_args: Additional constructor arguments for `class_path`.
        sources: Objects to composite at every step, for `dense`. By default both in `run`, and neither in `train`.
        targets_file: A YAML file of the objects to render, in metres, or a mesh. By default six built-in shapes.
        steps: Optimiser steps.
        epochs: If set, passes over the real objects and synthetic images, instead of `steps`.
        batch_size: Chips per step.
        learning_rate: Peak of the AdamW schedule.
        backbone: A timm convolutional network, except for `resnet50_fpn`.
        pretrained: Whether the network starts from its published weights.
        backbone_file: A local copy of those weights, for offline machines.
        use_real: If false, train on the synthetic datasets alone, each image whole and unaugmented, as in the paper.
        use_range: Whether the detector receives each waterfall pixel's range from the nadir as an input.
        look_once: Whether prediction omits test-time augmentation. That is much faster, and finds fewer objects.
        synthetic_share: Fraction of the object chips that are synthetic, when `small` or `resnet50_fpn` has a mix.
        false_alarms_per_scene: False-alarm rate on validation scenes that sets the threshold for metrics and `label`.
        threshold: If set, the threshold of every command. Otherwise `predict` chooses one on each survey.
        weight_decay: AdamW's weight decay.
    """

    name: ModelName = "detector"
    network: DetectorNetwork = "dense"
    class_path: ClassPath | None = None
    init_args: dict[str, JsonValue] | None = None
    sources: list[SourceName] | None = None
    targets_file: str | None = None
    steps: PositiveInt = 1200
    epochs: PositiveInt | None = None
    batch_size: BatchSize = 32
    learning_rate: LearningRate = 1.5e-3
    backbone: str = "convnext_atto.d2_in1k"
    pretrained: bool = True
    backbone_file: str | None = None
    use_real: bool = True
    use_range: bool = True
    look_once: bool = True
    synthetic_share: Fraction = 0.33
    false_alarms_per_scene: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 4.0
    threshold: ScoreThreshold | None = None
    weight_decay: WeightDecay = 0.05


@with_config(ConfigDict(extra="forbid"))
class CallbackSpec(TypedDict):
    """A Lightning callback's class, and its constructor's arguments."""

    class_path: ClassPath
    init_args: NotRequired[dict[str, JsonValue]]


@dataclass(frozen=True)
class TrainerSettings:
    """The Lightning Trainer of every model.

    Attributes:
        precision: `auto` is bf16-mixed where the hardware has bfloat16, and otherwise 32-true.
        accumulate_grad_batches: Batches per optimiser step.
        gradient_clip_val: Maximum norm of the gradients. By default 5 for the dense detector, and otherwise no limit.
        num_workers: Loader processes. By default up to 8 with a GPU, and none without.
        val_check_interval: Optimiser steps between validations. By default a quarter of the run.
        early_stopping_patience: If set, training stops after this many validations with no lower validation/loss.
        compile: Whether to apply torch.compile to the training step.
        ema_decay: The decay that the moving average of the weights warms up to.
        callbacks: Further callbacks, each a mapping of `class_path` and optionally `init_args`.
    """

    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    accumulate_grad_batches: Annotated[int, Field(ge=1, le=1024)] = 1
    gradient_clip_val: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    num_workers: Annotated[int, Field(ge=0, le=256)] | None = None
    val_check_interval: PositiveInt | None = None
    early_stopping_patience: PositiveInt | None = None
    compile: bool = False
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    callbacks: list[CallbackSpec] | None = None


@dataclass(frozen=True)
class SamplingSettings:
    """What the dense detector's chips contain.

    Attributes:
        object_fraction: Of the chips, those around a real object. By default 0.4, or 0.22 to 0.45 in a mix.
        clutter_fraction: Of the other chips from labelled scenes, those on an unlabelled blob.
        site_fraction: Of the chips that are not around a real object, those from the site.
        sprite_probability: For each of a chip's two synthetic objects. By default 0.65, falling to 0.2 with labels.
        decoy_fraction: Of the synthetic objects, those that become decoys and train as background.
        rendered_weight: Frequency of rendered objects, against 1 for all cut-out objects together.
        max_site_background_score: A location in the site that scores above this is not trained as background.
    """

    object_fraction: Fraction | None = None
    clutter_fraction: Fraction = 0.5
    site_fraction: Fraction = 0.6
    sprite_probability: Fraction | None = None
    decoy_fraction: Fraction = 0.35
    rendered_weight: Annotated[float, Field(gt=0, le=1000)] = 2.0
    max_site_background_score: Fraction = 0.7


@dataclass(frozen=True)
class AugmentationSettings:
    """Augmentation of the dense detector's chips.

    Attributes:
        max_zoom: Chips are enlarged or reduced by up to this factor.
        max_shear: The largest horizontal shear of a waterfall's chip, or of a pasted object.
        intensity_strength: Scales the variation of contrast, gain and noise. 0 disables it.
        blur_probability: Of blurring a chip.
        texture_probability: Of multiplying in another seabed's texture.
        dark_patch_probability: Of adding a dark patch with no highlight.
        surface_return_probability: Of adding the sea surface's echo.
        range_jitter: The range input is scaled by up to this fraction.
        range_dropout: Of the chips, those whose range is given as unknown.
    """

    max_zoom: Annotated[float, Field(ge=1, le=4)] = 1.35
    max_shear: Fraction = 0.4
    intensity_strength: Annotated[float, Field(ge=0, le=3)] = 1.0
    blur_probability: Fraction = 0.25
    texture_probability: Fraction = 0.4
    dark_patch_probability: Fraction = 0.3
    surface_return_probability: Fraction = 0.08
    range_jitter: Fraction = 0.2
    range_dropout: Fraction = 0.1


@dataclass(frozen=True)
class AdaptationSettings:
    """Adaptation to a site. Only the detectors with anchors fine-tune a control, which the first four settings govern.

    Attributes:
        steps: Optimiser steps, in addition to the control's.
        learning_rate: Peak of the AdamW schedule.
        synthetic_share: Fraction of the object chips that are synthetic.
        control_share: Weight of the control in the final average of its weights and the adapted weights.
        suspect_score: Detections in the site from this score are listed in suspects.csv, and erased for fine-tuning.
        scenes: Maximum number of the site's images to use, evenly spaced by name.
        rendered_objects: Number of held-out rendered objects behind the curve of Pd against size and range.
    """

    steps: PositiveInt = 400
    learning_rate: LearningRate = 1e-3
    synthetic_share: Fraction = 0.5
    control_share: Fraction = 0.5
    suspect_score: ScoreThreshold = 0.2
    scenes: Annotated[int, Field(ge=1, le=100_000)] = 500
    rendered_objects: Annotated[int, Field(ge=10, le=100_000)] = 900


@dataclass(frozen=True)
class QualitySettings:
    """How a generator's samples are evaluated.

    Attributes:
        features: Feature network for FID, KID and IS. `pixels` needs no download, but is uninformative.
        features_file: A local copy of its weights, for offline machines.
        monitored_samples: Number of samples evaluated at each validation during training.
    """

    features: FeatureNetworkName = "timm_inception"
    features_file: str | None = None
    monitored_samples: Annotated[int, Field(ge=2, le=2000)] = 32


@dataclass(frozen=True)
class Settings:
    """Everything that a preset or an experiment file can set.

    Attributes:
        model: The kind of model that `train` trains.
        experiment: The MLflow experiment.
        seed: Seed of the weights and of the order of examples.
        synthetic: If set, `run` also trains the inpainting model and generates this many images. 0 is real only.
        control: Whether `run` also trains a real-only control.
        dataset: How images are split and scaled.
        generator: The generator and its training.
        detector: The detector and its training.
        adaptation: Adaptation to a site.
        quality: Evaluation of generated samples.
        trainer: The Lightning Trainer.
        sampling: What the dense detector's chips contain.
        augmentation: Their augmentation.
        smoke: Whether the models only check an installation, and so never take a real model's aliases.
    """

    model: ModelKind | None = None
    experiment: ExperimentName = "syn2real"
    seed: Seed = 0
    synthetic: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    control: bool = True
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    generator: GeneratorSettings = field(default_factory=GeneratorSettings)
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    adaptation: AdaptationSettings = field(default_factory=AdaptationSettings)
    quality: QualitySettings = field(default_factory=QualitySettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    augmentation: AugmentationSettings = field(default_factory=AugmentationSettings)
    smoke: bool = False

    @classmethod
    def from_flat(cls, values: Overrides) -> Settings:
        """Return the defaults with `values` applied.

        Args:
            values: Validated values by dotted name.
        """
        return cls().with_values(values)

    def with_values(self, values: Overrides) -> Settings:
        """Return a copy with `values` applied.

        Args:
            values: Validated values by dotted name.
        """
        changes: dict[str, Any] = {}
        for dotted_name, value in values.items():
            section, _, name = dotted_name.rpartition(".")
            if section:
                changes[section] = replace(changes.get(section, getattr(self, section)), **{name: value})
            else:
                changes[name] = value
        return replace(self, **changes)

    def to_flat_dict(self, *sections: str) -> dict[str, Any]:
        """Return the values by dotted name.

        Args:
            sections: Top-level names to include. By default all are included.
        """
        return flatten_mapping({key: value for key, value in asdict(self).items() if not sections or key in sections})

    def get_result_settings(self) -> dict[str, Any]:
        """Return the settings that determine the results of a job without a site, by dotted name."""
        job_settings = self.to_flat_dict("model", "experiment", "synthetic")
        return job_settings | self.get_model_settings("generator") | self.get_model_settings("detector")

    def get_model_settings(self, kind: ModelKind) -> dict[str, Any]:
        """Return the settings that determine one model, by dotted name.

        Args:
            kind: Which model.
        """
        values = self.to_flat_dict("seed", "dataset", kind, *TRAINING_SECTIONS[kind])
        return {name: value for name, value in values.items() if name not in EXECUTION_SETTINGS}


def flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one mapping with dotted keys. The value of `init_args` stays a mapping.

    Args:
        tree: The nested mappings.
        prefix: Prepended to every key.
    """
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        is_section = isinstance(value, Mapping) and not name.endswith(".init_args")
        flat |= flatten_mapping(value, f"{name}.") if is_section else {name: value}
    return flat
