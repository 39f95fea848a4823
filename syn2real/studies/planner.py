"""Expansion of a study file into a plan. Each step gets only the settings it uses, so others do not change its key."""

import inspect
import re
from itertools import product
from pathlib import Path

from syn2real.config import (
    EXECUTION_SETTINGS,
    TRAINING_SECTIONS,
    ModelKind,
    Overrides,
    Preset,
    Settings,
    flatten_mapping,
)
from syn2real.config_loading import merge_layers
from syn2real.errors import InputError
from syn2real.models.loading import composites_objects, get_model_class
from syn2real.studies.plan import FlatSettings, Plan, ReportRow, Step
from syn2real.studies.spec import (
    OWN_SITE,
    REAL,
    AugmentedSource,
    GeneratedSource,
    PastedSource,
    RenderedSource,
    StudySpec,
    split_mix,
)
from syn2real.training.checkpoints import IMPLIED_SETTINGS

SPLIT_SETTINGS = ("dataset.validation", "dataset.test", "dataset.waterfall", "dataset.chip_px")
SUBSET_SETTINGS = ("dataset.object_px", "dataset.only_class", "dataset.train_objects", "dataset.subset_seed")
COMMON_TRAINING_FIELDS = ("network", "batch_size", "learning_rate")
RESERVED_SETTINGS = (
    "model",
    "seed",
    "synthetic",
    "control",
    "detector.use_real",
    "detector.sources",
    "detector.targets_file",
    "detector.name",
    "generator.name",
)
OPTICAL_SUBJECT = "SUIM"
FIRST_STAGE_MIX = "real, first stage only"


class Planner:
    """Builds the plan of a study.

    Args:
        spec: The validated study file.
        path: Path of that file, for error messages and registered model names.
        preset: Base settings.
        overrides: Settings from the command line, which take precedence in every step.
        default_network: The `detector.network` if nothing else sets it.
    """

    def __init__(
        self, spec: StudySpec, path: Path, preset: Preset, overrides: Overrides, default_network: str = "dense"
    ) -> None:
        self._defaults = "defaults", {"detector.network": default_network}
        self.spec, self.path, self.preset, self.overrides = spec, path, preset, overrides
        self._plan = Plan()
        self._settings_cache: dict[str, FlatSettings] = {}

    def build_plan(self) -> Plan:
        """Add the steps of every seed, compared source and arm. Call it once per planner."""
        spec = self.spec
        if fixed := [name for name in spec.get_swept_settings() if name in flatten_mapping(self.overrides)]:
            raise InputError(f"--{fixed[0]}: would give every arm of the sweep in {self.path} the same value")
        subjects: dict[str, FlatSettings] = {name: {"dataset.only_class": name} for name in spec.classes}
        subjects = subjects or {self.resolve_settings()["dataset.only_class"] or "All classes": {}}
        for seed in spec.seeds:
            compared_sources = spec.compare if seed == self._get_generator_seed(seed) else []
            for (subject, overrides), source_name in product(subjects.items(), compared_sources):
                data_step = self._add_data(self.resolve_settings(overrides), spec.data, spec.test)
                self._add_quality(subject, source_name, seed, data_step, overrides)
            if spec.optical and compared_sources:
                data_step = self._add_data(Settings().to_flat_dict(), [spec.optical], [])
                for source_name in compared_sources:
                    self._add_quality(OPTICAL_SUBJECT, source_name, seed, data_step, {"dataset.only_class": None})
            for arm in spec.arms:
                self._add_arm(arm, seed)
        return self._plan

    def resolve_settings(self, *extra_layers: Overrides) -> FlatSettings:
        """Merge the preset, the study file's settings, `extra_layers` and the command line, in rising precedence.

        Args:
            *extra_layers: Nested or dotted settings, such as those of an arm.

        Raises:
            InputError: A setting is unknown, invalid, or one of `RESERVED_SETTINGS`.
        """
        file_layers = self.spec.settings, self.spec.by_preset.get(self.preset, {}), *extra_layers
        flat_layers = [flatten_mapping(layer) for layer in file_layers]
        cache_key = repr(flat_layers)
        if cache_key not in self._settings_cache:
            layers = [*((str(self.path), layer) for layer in flat_layers), ("options", flatten_mapping(self.overrides))]
            for origin, layer in layers:
                if reserved := [name for name in RESERVED_SETTINGS if name in layer]:
                    raise InputError(f"{origin}: a study sets {reserved[0]} itself, from its seeds, sources and mixes")
            self._settings_cache[cache_key] = merge_layers(self.preset, [self._defaults, *layers]).to_flat_dict()
        return self._settings_cache[cache_key]

    def _add_arm(self, arm: str, seed: int) -> None:
        """With anchors, if any mix has a site, all mixes with real data fine-tune one control, for equal steps."""
        settings, mixes = self.resolve_settings(self._get_arm_overrides(arm, seed)), self.spec.get_mixes(arm)
        data_step, control = self._add_data(settings, self.spec.data, self.spec.test), None
        if composites_objects(Settings.from_flat(settings)):
            for mix in mixes:
                self._plan.detectors.append(
                    ReportRow(arm, mix, seed, self._add_dense_mix(arm, mix, seed, settings, data_step))
                )
            return
        if any(map(self.spec.get_sites, mixes)):
            title = _format_title(FIRST_STAGE_MIX, arm, seed)
            control = self._add_detector(title, "control", settings, seed, data_step, [], use_real=True)
        for mix in mixes:
            title, use_real = _format_title(mix, arm, seed), REAL in split_mix(mix)
            if control and self.spec.get_sites(mix):
                step = self._add_cross_fitting(arm, mix, seed, settings, control)
            elif control and use_real:
                step = self._add_adaptation(title, mix, settings, control, self._add_sources(arm, mix, seed, data_step))
            else:
                source_steps = self._add_sources(arm, mix, seed, data_step)
                step = self._add_detector(title, mix, settings, seed, data_step, source_steps, use_real)
            self._plan.detectors.append(ReportRow(arm, mix, seed, step))
        if control:
            self._plan.detectors.append(ReportRow(arm, FIRST_STAGE_MIX, seed, control))

    def _get_arm_overrides(self, arm: str, seed: int) -> FlatSettings:
        overrides = flatten_mapping(self.spec.get_overrides(arm))
        is_subset = self.resolve_settings(overrides)["dataset.train_objects"]
        return overrides | ({"dataset.subset_seed": seed} if self.spec.vary_subsets and is_subset else {})

    def _add_dense_mix(self, arm: str, mix: str, seed: int, settings: FlatSettings, data_step: Step) -> Step:
        """Rendered and pasted objects need no step of their own, and a site needs no control."""
        title, use_real, composited = _format_title(mix, arm, seed), REAL in split_mix(mix), {}
        source_steps, sites = [], self.spec.get_sites(mix)
        for name in split_mix(mix):
            source = self.spec.sources.get(name)
            if isinstance(source, RenderedSource) or (isinstance(source, PastedSource) and use_real):
                composited[source.make] = getattr(source, "targets_file", None)
            elif source:
                source_steps.append(self._add_source(arm, name, seed, data_step))
        extra: FlatSettings = {"detector.sources": sorted(composited)} if composited else {}
        extra |= {"detector.targets_file": composited["rendered"]} if composited.get("rendered") else {}
        if composited and not use_real:  # no label is used, so the subset of labels has no effect
            settings = settings | {"dataset.train_objects": None, "dataset.subset_seed": None}
            extra["dataset.swath_m"] = settings["dataset.swath_m"]
        if not sites:
            return self._add_detector(title, mix, settings, seed, data_step, source_steps, use_real, extra)
        site_settings = _select_settings(
            settings, *SUBSET_SETTINGS, "dataset.test_objects", "dataset.metres_per_px", "adaptation.scenes"
        )
        site_settings |= {} if use_real else extra | {"detector.use_real": False}
        steps = []
        for fold in (None,) if OWN_SITE in sites else (0, 1):
            suffix = "" if fold is None else f", half {fold + 1}"
            site_title = _format_title(f"Seabed{suffix}", arm, seed)
            site_step = self._plan.add_step("seabed", site_title, site_settings, (data_step,), {"half": fold})
            steps.append(
                self._add_detector(
                    title + suffix, mix, settings, seed, data_step, [site_step, *source_steps], use_real, extra
                )
            )
        if OWN_SITE in sites:
            return steps[0]
        return self._plan.add_step("pooled", title, steps[0].settings, (data_step, *steps), {"own": False})

    def _add_cross_fitting(self, arm: str, mix: str, seed: int, settings: FlatSettings, control: Step) -> Step:
        """Adapt a detector to each of two folds of the test split, and evaluate their pooled predictions."""
        data_step, title, fold_steps = control.dependencies[0], _format_title(mix, arm, seed), []
        background_settings = _select_settings(
            settings, *SUBSET_SETTINGS, "dataset.test_objects", "adaptation.suspect_score", "adaptation.scenes"
        )
        for fold in (0, 1):
            background_title = _format_title(f"Seabed of half {fold + 1}", arm, seed)
            background_step = self._plan.add_step(
                "seabed", background_title, background_settings, (data_step, control), {"half": fold}
            )
            source_steps = [background_step, *self._add_sources(arm, mix, seed, data_step, background_step)]
            fold_steps.append(self._add_adaptation(f"{title}, half {fold + 1}", mix, settings, control, source_steps))
        options = {"own": OWN_SITE in self.spec.get_sites(mix)}
        return self._plan.add_step("pooled", title, fold_steps[0].settings, (data_step, *fold_steps), options)

    def _add_adaptation(
        self, title: str, model_name: str, settings: FlatSettings, control: Step, source_steps: list[Step]
    ) -> Step:
        fields = ["steps", "learning_rate", "control_share"]
        if any(step.kind != "seabed" for step in source_steps):
            fields.append("synthetic_share")
        step_settings = control.settings | _select_settings(settings, *(f"adaptation.{name}" for name in fields))
        dependencies = control.dependencies[0], control, *source_steps
        unhashed_options = control.unhashed_options | {"model": self._format_model_name(model_name)}
        return self._plan.add_step("adapted", title, step_settings, dependencies, unhashed_options=unhashed_options)

    def _add_sources(self, arm: str, mix: str, seed: int, data_step: Step, *background_steps: Step) -> list[Step]:
        source_names = [name for name in split_mix(mix) if name in self.spec.sources]
        return [self._add_source(arm, name, seed, data_step, *background_steps) for name in source_names]

    def _add_source(self, arm: str, source_name: str, seed: int, data_step: Step, *background_steps: Step) -> Step:
        """Inpainted and pasted objects are composited onto the output of `background_steps`, if one is given."""
        source, overrides = self.spec.sources[source_name], self._get_arm_overrides(arm, seed)
        title, add_step = f"{source_name}, seed {seed}", self._plan.add_step
        if isinstance(source, RenderedSource):
            raise InputError(f"{self.path}: source {source_name} is rendered, which needs detector.network dense")
        if isinstance(source, GeneratedSource):
            step = self._add_samples(source_name, seed, data_step, overrides, *background_steps)
            if step.dependencies[1].settings["generator.network"] != "painter":
                step = add_step("labels", f"Label {title}", {}, (step, self._add_labeler(arm, seed, data_step)))
        elif isinstance(source, PastedSource):
            settings = _select_settings(self.resolve_settings(overrides), *SUBSET_SETTINGS) | {"seed": seed}
            dependencies = data_step, *background_steps
            step = add_step("pasted", f"Paste {title}", settings, dependencies, {"count": source.count})
        elif isinstance(source, AugmentedSource):
            settings = _select_settings(self.resolve_settings(overrides), *SUBSET_SETTINGS, "generator.image_px")
            settings |= {"seed": seed}
            step = add_step("augmented", f"Augment {title}", settings, (data_step,), {"count": source.count})
        else:
            input_names = filter(None, (source.of, source.like))
            input_steps = tuple(self._add_source(arm, name, seed, data_step, *background_steps) for name in input_names)
            step = add_step("noisy", f"Add noise for {title}", {"seed": seed}, input_steps, {"by": source.by})
        step.unhashed_options.setdefault("source", source_name)
        if (row := ReportRow(arm, source_name, seed, step)) not in self._plan.sources:
            self._plan.sources.append(row)
        return step

    def _add_labeler(self, arm: str, seed: int, data_step: Step) -> Step:
        """The labeler takes only the arm's dataset settings, so labels do not vary with the arm's detector settings."""
        arm_overrides = self._get_arm_overrides(arm, seed)
        dataset_overrides = {name: value for name, value in arm_overrides.items() if name.startswith("dataset.")}
        settings = self.resolve_settings({"detector.epochs": None}, self.spec.labeller, dataset_overrides)
        step = self._add_detector(f"Labeller, seed {seed}", "labeller", settings, seed, data_step, [], use_real=True)
        if (row := ReportRow(arm, "labeller", seed, step)) not in self._plan.labelers:
            self._plan.labelers.append(row)
        return step

    def _add_detector(
        self,
        title: str,
        model_name: str,
        settings: FlatSettings,
        seed: int,
        data_step: Step,
        source_steps: list[Step],
        use_real: bool,
        extra_settings: FlatSettings | None = None,
    ) -> Step:
        has_timm_backbone = settings["detector.network"] != "resnet50_fpn"
        fields = [*COMMON_TRAINING_FIELDS, "pretrained", "backbone_file", "look_once"]
        fields.append("epochs" if settings["detector.epochs"] else "steps")
        fields.append("threshold" if settings["detector.threshold"] else "false_alarms_per_scene")
        if has_timm_backbone:
            fields.append("backbone")
        if use_real and source_steps:
            fields.append("synthetic_share")
        step_settings = _select_settings(settings, *SUBSET_SETTINGS, "dataset.test_objects", "dataset.metres_per_px")
        step_settings |= _select_settings(settings, *(f"detector.{name}" for name in fields))
        step_settings |= {"seed": seed, "detector.use_real": use_real}
        step_settings["detector.use_range"] = (
            settings["detector.use_range"] and has_timm_backbone and bool(use_real or extra_settings)
        )
        step_settings |= extra_settings or {}
        dependencies, unhashed_options = (data_step, *source_steps), {"model": self._format_model_name(model_name)}
        return self._add_training("detector", title, settings, step_settings, dependencies, unhashed_options)

    def _add_quality(self, subject: str, source_name: str, seed: int, data_step: Step, overrides: Overrides) -> None:
        samples_step = self._add_samples(source_name, seed, data_step, overrides)
        samples_step.unhashed_options.setdefault("source", source_name)
        settings = self._resolve_generator_settings(source_name, overrides)
        step_settings = _select_settings(
            settings, *SUBSET_SETTINGS, "generator.image_px", "quality.features", "quality.features_file"
        )
        title = f"Score {source_name} of {subject}, seed {seed}"
        step = self._plan.add_step("quality", title, step_settings, (data_step, samples_step))
        self._plan.qualities.append(ReportRow(subject, source_name, seed, step))

    def _add_samples(
        self, source_name: str, seed: int, data_step: Step, overrides: Overrides, *background_steps: Step
    ) -> Step:
        source, settings = self.spec.sources[source_name], self._resolve_generator_settings(source_name, overrides)
        assert isinstance(source, GeneratedSource)
        seed, network = self._get_generator_seed(seed), settings["generator.network"]
        is_optical = data_step.options["sources"] == [self.spec.optical]
        subject = OPTICAL_SUBJECT if is_optical else settings["dataset.only_class"] or "all classes"
        generator_step = self._add_generator(subject, settings, seed, data_step)
        fields = []
        if network != "dcgan":
            fields = ["sampler", "ddim_steps"] if settings["generator.sampler"] == "ddim" else ["sampler"]
        step_settings = _select_settings(settings, *SUBSET_SETTINGS, *(f"generator.{name}" for name in fields))
        step_settings["seed"] = seed
        title = f"Sample {source_name} of {subject}, seed {seed}"
        dependencies = data_step, generator_step, *(background_steps if network == "painter" else ())
        return self._plan.add_step("samples", title, step_settings, dependencies, {"count": source.count})

    def _add_generator(self, subject: str, settings: FlatSettings, seed: int, data_step: Step) -> Step:
        network = settings["generator.network"]
        fields = [*COMMON_TRAINING_FIELDS, "channels", "epochs" if settings["generator.epochs"] else "steps"]
        if network != "painter":
            fields.append("image_px")
        step_settings = _select_settings(settings, *SUBSET_SETTINGS, *(f"generator.{name}" for name in fields))
        step_settings["seed"] = seed
        unhashed_options = {name: value for name, value in settings.items() if name.startswith("quality.")}
        unhashed_options["model"] = self._format_model_name(f"{network}-{subject}")
        title = f"{network} of {subject}, seed {seed}"
        return self._add_training("generator", title, settings, step_settings, (data_step,), unhashed_options)

    def _add_training(
        self,
        kind: ModelKind,
        title: str,
        settings: FlatSettings,
        step_settings: FlatSettings,
        dependencies: tuple[Step, ...],
        unhashed_options: FlatSettings,
    ) -> Step:
        """A custom model's key includes its source file, so editing that file reruns its steps."""
        names = [f"{kind}.{name}" for name in ("network", "class_path", "init_args")]
        model_class, options = get_model_class(Settings.from_flat(_select_settings(settings, *names)), kind), {}
        # Only changed values are hashed, which keeps the keys of steps that were stored before these settings existed.
        step_settings = step_settings | {
            name: value
            for name, value in Settings.from_flat(settings).get_model_settings(kind).items()
            if name.startswith((f"{kind}.weight_decay", *TRAINING_SECTIONS[kind])) and value != IMPLIED_SETTINGS[name]
        }
        unhashed_options = unhashed_options | _select_settings(settings, *EXECUTION_SETTINGS)
        if settings[f"{kind}.class_path"]:
            step_settings = step_settings | _select_settings(settings, *names)
            options["source_file"] = inspect.getfile(model_class)
        return self._plan.add_step(kind, title, step_settings, dependencies, options, unhashed_options)

    def _add_data(self, settings: FlatSettings, sources: list[str], test_sources: list[str]) -> Step:
        names = [*SPLIT_SETTINGS]
        if settings["dataset.chip_px"]:
            names.append("dataset.object_px")
        if "simulated" in sources:
            names.append("dataset.simulated_scenes")
        title, options = f"Prepare {', '.join(sources + test_sources)}", {"sources": sources, "test": test_sources}
        return self._plan.add_step("data", title, _select_settings(settings, *names), (), options)

    def _get_generator_seed(self, seed: int) -> int:
        return self.spec.seeds[0] if self.spec.share_generators else seed

    def _resolve_generator_settings(self, source_name: str, overrides: Overrides) -> FlatSettings:
        return self.resolve_settings({"generator": getattr(self.spec.sources[source_name], "generator", {})}, overrides)

    def _format_model_name(self, name: str) -> str:
        return re.sub(r"[^\w.-]+", "-", f"{self.path.stem}-{name}")


def _format_title(name: str, arm: str, seed: int) -> str:
    return ", ".join(filter(None, [name, arm, f"seed {seed}"]))


def _select_settings(settings: FlatSettings, *names: str) -> FlatSettings:
    return {name: settings[name] for name in names}
