"""Targets, rendering, and compositing."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from torch.utils.data import default_collate

import syn2real
from syn2real.config import SamplingSettings
from syn2real.datamodules import MixedDataModule
from syn2real.datamodules.composites import REAL_SLOT_COUNT
from syn2real.errors import InputError
from syn2real.sonar.geometry import PIXEL_M
from syn2real.synthesis.compositing import composite_batch
from syn2real.synthesis.rendering import Appearance, RenderedSource, compute_shadow_and_echo
from syn2real.synthesis.sources import CutoutSource
from syn2real.synthesis.targets import Target, load_mesh_points, read_targets


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return syn2real.prepare("simulated", tmp_path_factory.mktemp("data"), "smoke")


def create_sampler(directory, *sources):
    data = MixedDataModule(directory, sources=sources)
    return data.create_composite_sampler(replace(data.fit_input_spec("detection"), size=(96, 96)), 0)


def sample_batch(sampler, count=48):
    return default_collate([sampler(np.random.default_rng(index)) for index in range(count)])


@settings(max_examples=30)
@given(st.floats(0.4, 1.2), st.floats(0.12, 0.5))
def test_shadow_ends_where_the_ray_over_the_top_meets_the_seabed(height_m, grazing_sine):
    shadow, echo = compute_shadow_and_echo(np.full((6, 2), height_m), grazing_sine)
    # The sonar flies at 8 heights. In slant range, similar triangles give the shadow's length.
    altitude_m = max(8 * height_m, 2.0)
    start_m = altitude_m / grazing_sine
    top_m = math.hypot(math.sqrt(start_m**2 - altitude_m**2) + 2 * PIXEL_M, altitude_m - height_m)
    expected_m = top_m * altitude_m / (altitude_m - height_m) - start_m
    row = len(shadow) // 2
    assert shadow[row].sum() * PIXEL_M == pytest.approx(expected_m, rel=0.03, abs=0.2)
    assert echo[row].argmax() <= (shadow[row] > 0.5).argmax() + 1
    assert not shadow[0].any() and not echo[0].any()


@settings(max_examples=60)
@given(st.sampled_from(read_targets(None)), st.floats(0, 1), st.floats(0.03, 0.5), st.integers(0, 2**32))
def test_rendered_sprite_is_finite_and_its_box_surrounds_its_mask(target, range_fraction, pixel_m, seed):
    sprite = RenderedSource((target,), pixel_m, Appearance(), 0).render(np.random.default_rng(seed), range_fraction)
    attenuation, echo, mask = np.moveaxis(sprite.layers, 2, 0)
    rows, columns = np.nonzero(mask)
    assert np.isfinite(sprite.layers).all() and 0 <= attenuation.min() <= attenuation.max() <= 1 and echo.min() >= 0
    assert np.all(np.less(sprite.box[:2], (columns.min(), rows.min())))
    assert np.all(np.greater(sprite.box[2:], (columns.max() + 1, rows.max() + 1)))
    assert (attenuation * mask).sum() >= 0.4 * attenuation.sum()


def test_shadows_lengthen_with_range_and_shorten_with_burial():
    def measure_width(range_fraction, burial):
        source = RenderedSource(
            (Target(name="a", shape="cone", length=1, height=0.5, burial=burial),), 0.1, Appearance(), 0
        )
        return np.mean(
            [
                source.render(np.random.default_rng(seed), range_fraction).layers[..., 2].any(0).sum()
                for seed in range(8)
            ]
        )

    assert measure_width(0.9, 0) > 1.5 * max(measure_width(0.25, 0), measure_width(0.9, 0.7))


def test_mesh_and_built_in_shape_have_their_sizes_in_metres():
    trimesh.creation.box((2.0, 0.8, 0.5)).export("crate.stl")
    Path("targets.yaml").write_text(
        "targets:\n- {name: crate, mesh: crate.stl}\n- {name: 7, shape: wedge, length: 2, width: 0.8, height: 0.5}"
    )
    targets = read_targets(Path("targets.yaml"))
    assert [target.name for target in targets] == ["crate", "7"]
    assert read_targets(Path("crate.stl")) == targets[:1]
    for target in targets:
        heights = target.sample_height_map(np.random.default_rng(0), 4, 0.25) / 4
        assert heights.max() == pytest.approx(0.5, abs=0.02)
        assert (heights > 0).sum() * (PIXEL_M / 4) ** 2 == pytest.approx(1.6, rel=0.1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("targets: []", "targets: List should have at least 1"),
        ("targets: [{name: a, shape: cube, length: 1}]", "targets.0.shape"),
        ("targets: [{name: a, shape: cone, length: 1}]", "shape cone takes exactly height, length"),
        (
            "targets: [{name: a, shape: sphere, length: 900}]",
            "targets.0.length: Input should be less than or equal to 20",
        ),
        ("targets: [{name: a, mesh: missing.stl}]", "missing.stl: no such mesh file"),
        ("targets: [{name: a, mesh: millimetres.stl}]", "expected metres"),
        ("targets: [{name: a, mesh: text.stl}]", "text.stl: cannot read it as a mesh"),
    ],
)
def test_invalid_targets_file_gives_one_line(text, expected):
    trimesh.creation.box((2000, 800, 500)).export("millimetres.stl")
    Path("text.stl").write_text("not a mesh")
    Path("targets.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        read_targets(Path("targets.yaml"))


def test_box_margins_are_fitted_to_the_labels(dataset_directory):
    sampler = MixedDataModule(dataset_directory).train_sampler
    assert Appearance.from_cutouts(CutoutSource(sampler)).box_margins_px == pytest.approx([0] * 4, abs=0.6)
    sampler.objects = [
        (view, replace(instance, box=tuple(np.add(instance.box, (-3, -1, 0, 5))))) for view, instance in sampler.objects
    ]
    assert Appearance.from_cutouts(CutoutSource(sampler)).box_margins_px == pytest.approx([3, 1, 0, 5], abs=0.6)


@pytest.mark.parametrize("source", ["rendered", "pasted"])
def test_composited_object_lies_under_its_label_with_its_highlight_before_its_shadow(dataset_directory, source):
    batch = sample_batch(create_sampler(dataset_directory, source))
    images, labels = composite_batch(batch, with_augmentation=False)
    changes, offsets = images - (batch.seabed * batch.median[:, None, None]).clamp(0, 1), []
    for index, slot in labels[:, REAL_SLOT_COUNT:].nonzero().tolist():
        x0, y0, x1, y1 = batch.boxes[index, REAL_SLOT_COUNT + slot].tolist()
        mask = batch.masks[index, REAL_SLOT_COUNT + slot] > 0
        assert mask[int(y0) : math.ceil(y1), int(x0) : math.ceil(x1)].sum() > 0.8 * mask.sum() > 0
        brighter, darker = ((sign * changes[index] * mask).clamp(min=0).sum(0) for sign in (1, -1))
        offsets.append(((darker / darker.sum() - brighter / brighter.sum()) * torch.arange(96)).sum())
    assert len(offsets) > 10 and np.mean(np.array(offsets) > 0) > 0.9


def test_edited_mesh_is_read_again():
    path = Path("target.stl")
    for index, length_m in enumerate((1, 2)):
        trimesh.creation.box((length_m, 0.5, 0.5)).export(path)
        os.utime(path, (index, index))
        assert load_mesh_points(path.resolve())[:, 0].max() == pytest.approx(length_m)


def test_shadow_keeps_the_texture_of_the_seabed(dataset_directory):
    batch = sample_batch(create_sampler(dataset_directory, "rendered"))
    images, _ = composite_batch(batch, with_augmentation=False, keeps_hidden=True)
    attenuation, echo, _ = batch.sprites.sum(1).unbind(1)
    is_shadow = (attenuation > 0.5) & (attenuation < 0.9) & (echo < 0.01)
    recovered = images / batch.median[:, None, None] / (1 - attenuation)
    assert is_shadow.sum() > 500 and np.corrcoef(recovered[is_shadow], batch.seabed[is_shadow])[0, 1] > 0.9


def test_decoys_change_the_seabed_and_have_no_label(dataset_directory):
    batch = sample_batch(
        replace(create_sampler(dataset_directory, "rendered"), sampling=SamplingSettings(decoy_fraction=1))
    )
    images, labels = composite_batch(batch, with_augmentation=False)
    changes = (images - (batch.seabed * batch.median[:, None, None]).clamp(0, 1)).abs().amax((1, 2))
    assert (changes > 0.05).sum() > 20 and not labels[:, REAL_SLOT_COUNT:].any()


@pytest.mark.parametrize("seabed", ["water", "rough"])
def test_object_that_the_seabed_would_hide_is_left_out(dataset_directory, seabed):
    batch = sample_batch(
        replace(create_sampler(dataset_directory, "rendered"), sampling=SamplingSettings(decoy_fraction=0))
    )
    noise = (
        torch.randn(48, 24, 24, generator=torch.Generator().manual_seed(0))
        .repeat_interleave(4, 1)
        .repeat_interleave(4, 2)
    )
    hiding = batch._replace(
        seabed=torch.full_like(noise, 0.05) if seabed == "water" else 2.0 * (noise > 0), sprites=batch.sprites * 0.3
    )
    flat = hiding._replace(seabed=torch.ones_like(noise))
    (_, flat_labels), (images, labels) = (composite_batch(chips, with_augmentation=False) for chips in (flat, hiding))
    assert flat_labels[:, REAL_SLOT_COUNT:].count_nonzero() > 30 and not labels[:, REAL_SLOT_COUNT:].any()
    has_target = batch.labels[:, REAL_SLOT_COUNT:].all(1)
    assert has_target.any()
    torch.testing.assert_close(
        images[has_target], (hiding.seabed * batch.median[:, None, None]).clamp(0, 1)[has_target]
    )


def test_real_masks_and_boxes_follow_the_warp(dataset_directory):
    batch = sample_batch(replace(create_sampler(dataset_directory), sampling=SamplingSettings(object_fraction=1)))
    pairs = batch.labels.nonzero().tolist()
    for index, slot in pairs:
        rows, columns = np.nonzero(batch.masks[index, slot].numpy())
        extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert batch.boxes[index, slot].tolist() == pytest.approx(extent, abs=7)
    shadow_levels = [batch.seabed[index][batch.masks[index, slot] > 0].median() for index, slot in pairs]
    assert len(pairs) > 40 and np.median(shadow_levels) < 0.5


@pytest.mark.parametrize("source", ["rendered", "pasted"])
def test_generate_writes_a_composited_source_as_coco(dataset_directory, source):
    for name, count in (("few", 2), ("more", 6)):
        syn2real.generate(source, dataset_directory, name, count=count, seed=1)
    coco = COCO("more/annotations.json")
    synthetic = [annotation for annotation in coco.anns.values() if annotation.get("is_painted")]
    assert sorted(annotation["image_id"] for annotation in synthetic) == [1, 2, 3, 4, 5, 6]
    assert all(coco.annToMask(annotation).sum() == annotation["area"] > 10 for annotation in synthetic)
    assert len({Path(name, "images/synthetic_000001.png").read_bytes() for name in ("few", "more")}) == 1
    data = MixedDataModule(dataset_directory, synthetic="more")
    data.build_datasets(replace(data.fit_input_spec("detection"), is_composited=True))
    assert sample_batch(data.train_dataset.factory).labels[:, REAL_SLOT_COUNT:].any()
