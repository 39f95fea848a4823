"""The dependency graph of a study. Steps are keyed by a hash of their inputs, so identical steps run once."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from syn2real.datasets.sources import read_sources
from syn2real.files import hash_file, hash_value, list_files
from syn2real.synthesis.targets import hash_targets, read_targets

# These strings are hashed into step keys, and prefix the names of step directories.
StepKind = Literal[
    "data",
    "generator",
    "samples",
    "labels",
    "augmented",
    "noisy",
    "pasted",
    "seabed",
    "quality",
    "detector",
    "adapted",
    "pooled",
]
FlatSettings = dict[str, Any]
# Earlier releases lacked these settings. Omitting them when they are disabled keeps the keys of stored steps valid.
UNHASHED_WHEN_DISABLED = (
    "detector.use_range",
    "detector.look_once",
    "adaptation.control_share",
    "dataset.metres_per_px",
    "dataset.subset_seed",
)


@dataclass(frozen=True, eq=False)
class Step:
    """A unit of work with its own output directory. Instances compare by identity.

    Attributes:
        kind: Selects the step's handler.
        key: Hash of `kind`, `settings`, `options` and the keys of `dependencies`.
        settings: The settings that affect the result, by dotted name.
        dependencies: Steps whose outputs it reads. Handlers rely on the order.
        options: Handler parameters that are not settings, such as a sample count.
        title: Name in progress messages and MLflow.
        unhashed_options: Parameters that do not affect the result, such as the registered model name.
    """

    kind: StepKind
    key: str
    settings: FlatSettings
    dependencies: tuple[Step, ...]
    options: dict[str, Any]
    title: str
    unhashed_options: dict[str, Any]

    @property
    def name(self) -> str:
        """The name of the step's directory."""
        return f"{self.kind}-{self.key[:12]}"


class ReportRow(NamedTuple):
    """The location of a step's result in the report.

    Attributes:
        table: An arm, or the class whose samples are compared.
        name: A mix or a source.
        seed: The study seed.
        step: The step that produces the result. Several rows may refer to one step.
    """

    table: str
    name: str
    seed: int
    step: Step


@dataclass
class Plan:
    """The deduplicated steps of a study, and the report rows that refer to them.

    Attributes:
        detectors: A row per arm, mix and seed.
        qualities: A row of generator metrics per class, compared source and seed.
        sources: A row per arm, synthetic source and seed.
        labelers: A row per arm and seed that needs a detector to label unconditional samples.
    """

    detectors: list[ReportRow] = field(default_factory=list)
    qualities: list[ReportRow] = field(default_factory=list)
    sources: list[ReportRow] = field(default_factory=list)
    labelers: list[ReportRow] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._steps_by_key: dict[str, Step] = {}
        self._hash_source = cache(_hash_source)

    @property
    def steps(self) -> list[Step]:
        """All steps, in topological order."""
        return list(self._steps_by_key.values())

    def add_step(
        self,
        kind: StepKind,
        title: str,
        settings: FlatSettings,
        dependencies: tuple[Step, ...],
        options: dict[str, Any] | None = None,
        unhashed_options: dict[str, Any] | None = None,
    ) -> Step:
        """Add a step and return it, or return the existing step with the same key.

        Args:
            kind: Selects the step's handler.
            title: Name in progress messages and MLflow. Not hashed.
            settings: The settings that affect the result, by dotted name.
            dependencies: Steps of this plan whose outputs it reads.
            options: Handler parameters that affect the result.
            unhashed_options: Handler parameters that do not.
        """
        inputs = settings | (options or {})
        inputs = {name: value for name, value in inputs.items() if value or name not in UNHASHED_WHEN_DISABLED}
        # Files are hashed by content, so editing one reruns its steps and moving one does not.
        for name, value in inputs.items():
            if name in ("sources", "test"):
                inputs[name] = [self._hash_source(source) for source in value]
            elif name == "detector.targets_file" and value:  # it may name meshes
                inputs[name] = hash_targets(read_targets(Path(value)))
            elif name.endswith("_file") and value:
                inputs[name] = self._hash_source(value)
        key = hash_value([kind, inputs, [step.key for step in dependencies]])
        if key not in self._steps_by_key:
            step = Step(kind, key, settings, dependencies, options or {}, title, unhashed_options or {})
            self._steps_by_key[key] = step
        return self._steps_by_key[key]


def _hash_source(source: str) -> str:
    """Hash the content of a file or directory. A name that is not a path, such as `simulated`, is returned as is."""
    path = Path(source)
    if not path.exists():
        return source
    if path.suffix == ".json":  # an annotation file, whose images must be hashed too
        return read_sources([path]).compute_fingerprint()
    files = [path] if path.is_file() else list_files(path)
    return hash_value([(file.relative_to(path).as_posix(), hash_file(file)) for file in files])
