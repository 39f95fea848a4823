"""The data of a run, as MLflow dataset inputs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from syn2real.datasets.storage import get_dataset_name
from syn2real.structures.scenes import SceneCollection, count_objects
from syn2real.synthesis.targets import DEFAULT_TARGETS_FILE, hash_targets, read_targets
from syn2real.tracking.runs import Run
from syn2real.training.checkpoints import CheckpointMetadata


@dataclass(frozen=True)
class DataInput:
    """One source of data.

    Attributes:
        name: By which the UI filters runs.
        context: "real", "synthetic" or "site".
        path: Its directory or file.
        digest: Of its content.
        counts: Images and objects.
    """

    name: str
    context: str
    path: Path
    digest: str
    counts: dict[str, Any]

    @classmethod
    def from_dataset(cls, dataset: SceneCollection, digest: str) -> DataInput:
        """Describe a real dataset, a synthetic one or a site.

        Args:
            dataset: The dataset.
            digest: Its fingerprint.
        """
        counts: dict[str, Any] = {"num_rows": len(dataset.scenes), "objects": count_objects(dataset.scenes)}
        context = "site" if dataset.is_background else "synthetic" if dataset.is_synthetic else "real"
        counts |= dataset.summarize_splits() if context == "real" else {}
        return cls(get_dataset_name(dataset), context, dataset.directory, digest, counts)


def list_training_inputs(
    dataset: SceneCollection, mix: list[SceneCollection], metadata: CheckpointMetadata
) -> list[DataInput]:
    """Return the real data, the datasets of the mix, and the sources that are composited at every step.

    Args:
        dataset: The real data, which has no scenes in a run with no labels.
        mix: The synthetic datasets and any site.
        metadata: The job's settings and fingerprints.
    """
    inputs = [DataInput.from_dataset(dataset, metadata.dataset_fingerprint)] if dataset.scenes else []
    inputs += map(DataInput.from_dataset, mix, metadata.mix_fingerprints, strict=False)
    for source in metadata.settings.get("detector.sources") or ():
        if source == "pasted":
            counts = {"objects": metadata.split_counts["train"]["objects"]}
            inputs.append(replace(inputs[0], name=source, context="synthetic", counts=counts))
        else:
            path = Path(metadata.settings["detector.targets_file"] or DEFAULT_TARGETS_FILE)
            name, targets = source if path == DEFAULT_TARGETS_FILE else f"{source} {path.name}", read_targets(path)
            inputs.append(DataInput(name, "synthetic", path, hash_targets(targets), {"targets": len(targets)}))
    return inputs


def log_inputs(run: Run, inputs: Iterable[DataInput]) -> None:
    """Record a run's data. Repeating the call adds nothing.

    Args:
        run: The run.
        inputs: Its data.
    """
    datasets = [
        DatasetInput(
            Dataset(
                item.name,
                item.digest,
                "local",
                json.dumps({"uri": str(item.path.resolve())}),
                None,
                json.dumps(item.counts),
            ),
            [InputTag("mlflow.data.context", item.context)],
        )
        for item in inputs
    ]
    run.client.log_inputs(run.id, datasets)
