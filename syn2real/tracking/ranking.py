"""Whether a newly registered model takes an alias from the version that has it."""

from syn2real.training.checkpoints import Checkpoint

# In order of preference. A GAN has no validation loss that measures its quality.
RANKING_METRICS = {"detector": ("box_ap",), "generator": ("loss", "kid")}
LOWER_IS_BETTER = ("loss", "kid")
# A generator's loss and KID are on another scale if one of these differs.
GENERATOR_SCALE_KEYS = ("classes", "preprocessing", "patch_size", "image_px", "mean", "std", "generator.network")


def get_ranking_score(checkpoint: Checkpoint) -> tuple[str, float] | None:
    """Return the name and value of the validation metric that ranks a model, or None if it has none.

    Args:
        checkpoint: Of either kind.
    """
    metrics = checkpoint.metadata.scores.get("validation", {}).get("metrics", {})
    return next(((name, metrics[name]) for name in RANKING_METRICS[checkpoint.metadata.kind] if name in metrics), None)


def find_reason_to_keep(alias: str, incumbent: Checkpoint, candidate: Checkpoint) -> str | None:
    """Return why an alias stays with `incumbent`, or None if it moves to `candidate`.

    Args:
        alias: `best` or `last`.
        incumbent: The version that has the alias.
        candidate: The new version.
    """
    if candidate.is_smoke and not incumbent.is_smoke:
        return "is not a smoke model"
    if alias != "best" or incumbent.is_smoke:
        return None
    old_score, new_score = get_ranking_score(incumbent), get_ranking_score(candidate)
    if not (old_score and new_score and old_score[0] == new_score[0] and _are_comparable(incumbent, candidate)):
        return "has no comparable validation score"
    (name, old_value), (_, new_value) = old_score, new_score
    is_better = new_value < old_value if name in LOWER_IS_BETTER else new_value > old_value
    return None if is_better else f"has validation {name} {old_value:.4g}, against {new_value:.4g}"


def _are_comparable(first: Checkpoint, second: Checkpoint) -> bool:
    # Checkpoints before format 5 identify only the whole dataset.
    has_same_validation = any(
        getattr(first.metadata, name) == getattr(second.metadata, name)
        for name in ("validation_fingerprint", "dataset_fingerprint")
    )
    return has_same_validation and _get_scale(first) == _get_scale(second)


def _get_scale(checkpoint: Checkpoint) -> list[object]:
    if checkpoint.metadata.kind == "detector":
        return []
    values = checkpoint.content["hyper_parameters"] | checkpoint.metadata.settings
    has_kid = (get_ranking_score(checkpoint) or ("",))[0] == "kid"
    quality = [checkpoint.metadata.other_settings.get(f"quality.{name}") for name in ("features", "monitored_samples")]
    # The thread count changes the last digits of a mean.
    return [
        round(value, 4) if isinstance(value := values.get(key), float) else value for key in GENERATOR_SCALE_KEYS
    ] + quality * has_kid
