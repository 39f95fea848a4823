"""The schema and validation of a study file. Field names are the file's YAML keys."""

import math
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from syn2real.config import Preset, flatten_mapping
from syn2real.config_loading import apply_overrides, read_yaml
from syn2real.errors import InputError

# Built-in source names.
REAL = "real"  # the training split, as `run` uses it
SITE = "site"  # unlabeled backgrounds from one fold of the test split; evaluated on the other fold
OWN_SITE = "own site"  # the same backgrounds; evaluated on the fold that was adapted to
MAX_MIX_COUNT = 2000  # summed over all arms and seeds

SettingOverrides = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
NameList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
MetricName = Literal[
    "mask_ap",
    "mask_ap50",
    "box_ap",
    "box_ap50",
    "aupc",
    "box_aupc",
    "precision_50",
    "recall_50",
    "pooled_ap50",
    "pd_0.5",
    "pd_1",
]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class GeneratedSource(_StrictModel):
    """Samples from a trained generator.

    Attributes:
        make: Discriminator of the source type.
        count: Number of images.
        generator: Overrides of the `generator` settings, for this source only.
    """

    make: Literal["generated"]
    count: int = Field(200, ge=1, le=1_000_000)
    generator: SettingOverrides = {}


class AugmentedSource(_StrictModel):
    """Augmented crops of real training objects.

    Attributes:
        make: Discriminator of the source type.
        count: Number of images.
    """

    make: Literal["augmented"]
    count: int = Field(200, ge=1, le=1_000_000)


class PastedSource(_StrictModel):
    """Real training objects, copy-pasted onto backgrounds.

    Attributes:
        make: Discriminator of the source type.
        count: Number of images.
    """

    make: Literal["pasted"]
    count: int = Field(200, ge=1, le=1_000_000)


class RenderedSource(_StrictModel):
    """Objects rendered from acoustic geometry, which the dense detector composites at every step.

    Attributes:
        make: Discriminator of the source type.
        targets_file: The objects to render. By default, the built-in shapes.
    """

    make: Literal["rendered"]
    targets_file: str | None = None


class NoisySource(_StrictModel):
    """Another source with added Gaussian noise.

    Attributes:
        make: Discriminator of the source type.
        of: Name of the input source, which must be defined earlier.
        like: Name of an earlier source whose noise level is matched, if it exceeds that of the input.
        by: Relative increase of the noise level in all other cases; 0.1 is 10%.
    """

    make: Literal["noisy"]
    of: str
    like: str | None = None
    by: float = Field(0, ge=0, le=2)


SourceSpec = Annotated[
    GeneratedSource | RenderedSource | PastedSource | AugmentedSource | NoisySource, Field(discriminator="make")
]


class StudySpec(_StrictModel):
    """A validated study file.

    Attributes:
        data: Real data sources.
        test: Sources that are assigned entirely to the test split.
        preset: Base settings. If None, the command line or the hardware selects them.
        seeds: Every mix is trained once per seed.
        share_generators: Whether all seeds reuse the generators and samples of the first seed.
        vary_subsets: Whether each seed keeps other objects under `dataset.train_objects`.
        settings: Overrides for every step.
        by_preset: Additional overrides, by preset name.
        sources: Synthetic sources, by name.
        labeller: Overrides for the detector that labels unconditional samples.
        mixes: Training sets, as source names joined by "+". The first is the baseline.
        arms: Overrides by arm name. An arm runs every mix, or the subset under its key "mixes".
        sweep: Lists of values by setting. Validation expands every arm into one for each combination, and empties this.
        contrasts: Additional (mix, baseline) pairs to compare.
        judge_by: The metric that decides the verdicts.
        compare: Generated sources whose sample quality is evaluated.
        classes: Classes for which `compare` trains and evaluates separate generators.
        optical: SUIM directory, on which `compare` is repeated.
    """

    data: NameList = Field(min_length=1)
    test: NameList = []
    preset: Preset | None = None
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field([0, 1, 2], min_length=1)
    share_generators: bool = False
    vary_subsets: bool = False
    settings: SettingOverrides = {}
    by_preset: dict[Preset, SettingOverrides] = {}
    sources: dict[str, SourceSpec] = {}
    labeller: SettingOverrides = {}
    mixes: NameList = []
    arms: dict[str, SettingOverrides] = Field({"": {}}, min_length=1)
    sweep: SettingOverrides = {}
    contrasts: list[tuple[str, str]] = []
    judge_by: MetricName = "mask_ap"
    compare: NameList = []
    classes: NameList = []
    optical: str | None = None
    _baseline_arms: dict[str, str] = {}
    _swept_settings: list[str] = []

    def get_baseline_arm(self, arm: str) -> str:
        """Return the arm that an arm is compared with: its sweep's first combination, or else the first arm.

        Args:
            arm: A key of `arms`.
        """
        baseline = self._baseline_arms.get(arm, arm)
        return next(iter(self.arms)) if baseline == arm else baseline

    def get_swept_settings(self) -> list[str]:
        """Return the dotted names of the settings that the study's `sweep` varied."""
        return self._swept_settings

    def get_mixes(self, arm: str) -> list[str]:
        """Return the mixes that an arm trains, baseline first.

        Args:
            arm: A key of `arms`.
        """
        return self.arms[arm].get("mixes", self.mixes)

    def get_overrides(self, arm: str) -> dict[str, Any]:
        """Return an arm's setting overrides, without its "mixes" key.

        Args:
            arm: A key of `arms`.
        """
        return {name: value for name, value in self.arms[arm].items() if name != "mixes"}

    def get_sites(self, mix: str) -> list[str]:
        """Return the built-in site sources in a mix. A user-defined source with the same name shadows a built-in.

        Args:
            mix: Source names joined by "+".
        """
        return [name for name in split_mix(mix) if name in (SITE, OWN_SITE) and name not in self.sources]

    @model_validator(mode="after")
    def _expand_sweep(self) -> Self:
        values_by_name, arms = flatten_mapping(self.sweep), {}
        for name, values in values_by_name.items():
            is_valid = isinstance(values, list) and 1 < len(values) == len(set(map(repr, values)))
            _check_condition(is_valid, f"sweep: {name} must be a list of two or more distinct values")
            is_in_arm = any(name in flatten_mapping(overrides) for overrides in self.arms.values())
            _check_condition(not is_in_arm, f"sweep: {name} is also set by an arm")
        arm_count = len(self.arms) * math.prod(map(len, values_by_name.values()))
        _check_condition(
            arm_count <= MAX_MIX_COUNT or not self.sweep,
            f"sweep: makes {arm_count} arms, and the limit is {MAX_MIX_COUNT}",
        )
        for arm, overrides in self.arms.items():
            first_name = None
            for values in product(*values_by_name.values()):
                swept = dict(zip(values_by_name, values, strict=True))
                arm_name = ", ".join(filter(None, [arm, *(f"{name} {value}" for name, value in swept.items())]))
                arms[arm_name] = overrides | swept
                first_name = self._baseline_arms[arm_name] = arm_name if first_name is None else first_name
        self.arms, self.sweep, self._swept_settings = arms, {}, list(values_by_name)
        return self

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        _check_condition(
            not (self.vary_subsets and self.share_generators),
            "a shared generator would learn other seeds' objects; drop vary_subsets or share_generators",
        )
        defined_names: list[str] = []
        for name, source in self.sources.items():
            _check_condition(name != REAL and "+" not in name, f"a source cannot be called {name}")
            if isinstance(source, NoisySource):
                _check_condition(bool(source.like or source.by), f"source {name} needs `like` or `by`")
                for input_name in filter(None, (source.of, source.like)):
                    message = f"source {name} needs {input_name}, which is not a source above it"
                    _check_condition(input_name in defined_names, message)
                    is_stored = not isinstance(self.sources[input_name], RenderedSource)
                    _check_condition(is_stored, f"source {name} needs stored images, which {input_name} has none of")
            defined_names.append(name)
        for mix in self.mixes:
            source_names = split_mix(mix)
            _check_condition(len(set(source_names)) == len(source_names), f"mix {mix} names a source twice")
            for name in source_names:
                is_defined = name in (REAL, SITE, OWN_SITE, *self.sources)
                _check_condition(is_defined, f"mix {mix} needs {name}, which is not a source")
            rendered_count = sum(isinstance(self.sources.get(name), RenderedSource) for name in source_names)
            _check_condition(rendered_count <= 1, f"mix {mix} has two rendered sources; list their targets in one file")
            max_site_count = int(REAL in source_names or rendered_count)
            _check_condition(
                len(self.get_sites(mix)) <= max_site_count,
                f"mix {mix} must have {REAL} or rendered objects, and one site",
            )
        unique_mixes = {frozenset(split_mix(mix)) for mix in self.mixes}
        _check_condition(len(unique_mixes) == len(self.mixes), "a mix is listed twice")
        for arm in self.arms:
            arm_mixes = self.get_mixes(arm)
            is_valid = (
                isinstance(arm_mixes, list)
                and bool(arm_mixes) == bool(self.mixes)
                and all(mix in self.mixes and arm_mixes.count(mix) == 1 for mix in arm_mixes)
            )
            _check_condition(is_valid, f"arm {arm}: its mixes must be a list of distinct entries of `mixes`")
        for name in self.compare:
            is_generated = isinstance(self.sources.get(name), GeneratedSource)
            _check_condition(is_generated, f"compare: {name} is not a generated source")
        for mix in (mix for pair in self.contrasts for mix in pair):
            _check_condition(mix in self.mixes, f"contrasts: {mix} is not a mix")
        _check_condition(len(set(self.seeds)) == len(self.seeds), "a seed is listed twice")
        _check_condition(bool(self.mixes or self.compare), "it has neither `mixes` nor `compare`")
        mix_count = len(self.seeds) * sum(len(self.get_mixes(arm)) for arm in self.arms)
        message = f"its arms and seeds make {mix_count} mixes, and the limit is {MAX_MIX_COUNT}"
        _check_condition(mix_count <= MAX_MIX_COUNT, message)
        return self


def split_mix(mix: str) -> list[str]:
    """Return the source names of a mix, stripped of whitespace.

    Args:
        mix: Source names joined by "+".
    """
    return [name.strip() for name in mix.split("+")]


def read_spec(path: Path) -> StudySpec:
    """Read and validate a study file.

    Args:
        path: YAML file. Its `extends` key may name a base file, relative to it.

    Raises:
        InputError: The file is invalid. The message names the first invalid field.
    """
    try:
        return StudySpec.model_validate(_read_with_inheritance(path, ()))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = "there is no such field" if first_error["type"] == "extra_forbidden" else first_error["msg"]
        location = [".".join(map(str, first_error["loc"]))] if first_error["loc"] else []
        raise InputError(": ".join([str(path), *location, cause.removeprefix("Value error, ")])) from None


def _read_with_inheritance(path: Path, visited_paths: tuple[Path, ...]) -> dict[str, Any]:
    """A file's fields replace those of the file that it `extends`, except for `settings`, which are merged."""
    if path.resolve() in visited_paths:
        raise InputError(f"{path}: extends itself")
    fields = read_yaml(path)
    if "extends" not in fields:
        return fields
    base_fields = _read_with_inheritance(path.parent / str(fields.pop("extends")), (*visited_paths, path.resolve()))
    if all(isinstance(document.get("settings"), dict) for document in (base_fields, fields)):
        fields["settings"] = apply_overrides(base_fields["settings"], fields["settings"])
    return base_fields | fields


def _check_condition(condition: bool, error_message: str) -> None:
    if not condition:
        raise ValueError(error_message)
