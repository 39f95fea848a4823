"""The diffusion samplers, the inpainting generator, and the placement of its objects."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Trainer
from pycocotools.coco import COCO
from torch.utils.data import DataLoader

import syn2real
from syn2real.datamodules.sonar import collate_patches
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.storage import open_dataset
from syn2real.models import InpaintingDiffusion
from syn2real.models.diffusion import COSINE_SCHEDULE, LINEAR_SCHEDULE, create_scheduler, run_reverse_process
from syn2real.structures.boxes import get_box_area, intersect_boxes
from syn2real.structures.scenes import Instance
from syn2real.synthesis.placement import sample_placement
from syn2real.training.optim import create_ema_callback
from syn2real.transforms.patches import Patch, PatchSampler
from syn2real.transforms.preprocessing import SceneSampler


@pytest.fixture
def generator(smoke_run_directory):
    return syn2real.load_model(smoke_run_directory / "generator.ckpt")


@pytest.fixture
def patch_sampler(smoke_run_directory, generator):
    scenes = open_dataset(smoke_run_directory / "dataset").get_split("train")
    return PatchSampler(SceneSampler(scenes, generator.preprocessing), generator.patch_size, True)


@pytest.mark.parametrize("schedule", [COSINE_SCHEDULE, LINEAR_SCHEDULE], ids=["cosine", "linear"])
@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_sampler_recovers_known_gaussian(sampler, schedule):
    mean, std, alphas_cumprod = -0.5, 0.4, create_scheduler(schedule).alphas_cumprod

    def predict_exact_velocity(noisy, timestep):
        alpha, sigma = alphas_cumprod[timestep].sqrt(), (1 - alphas_cumprod[timestep]).sqrt()
        clean = mean + alpha * std**2 * (noisy - alpha * mean) / (alpha**2 * std**2 + sigma**2)
        return (alpha * noisy - clean) / sigma

    device = torch.device("cpu")
    images = run_reverse_process(predict_exact_velocity, schedule, (1, 64, 64), [0, 1], sampler, 100, device)
    assert (images.mean().item(), images.std().item()) == pytest.approx((mean, std), abs=0.02)


def create_simple_patch(rng):
    """Return 16 x 16 px of seabed near 100, with a highlight of 220 and a shadow of 10 on a random side of it."""
    x, y = rng.integers(3, 6), rng.integers(3, 8)
    left, right = np.zeros((2, 16, 16), bool)
    left[y : y + 6, x : x + 4] = right[y : y + 6, x + 4 : x + 8] = True
    highlight, shadow = (left, right) if rng.random() < 0.5 else (right, left)
    pixels = np.select([highlight, shadow], [220, 10], rng.integers(90, 110, (16, 16))).astype(np.uint8)
    return Patch(pixels, Instance((x, y, x + 8, y + 6), "a"), highlight, shadow, 1.0)


@pytest.mark.filterwarnings("ignore:::lightning")  # advice on logging and validation, which this test omits
def test_inpainting_diffusion_learns_highlight_and_shadow():
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), InpaintingDiffusion(["a"], patch_size=(16, 16), channels=[16])
    # The objects are erased from the held-out patches, so that copying the input cannot pass.
    patches = [replace(create_simple_patch(rng), pixels=np.full((16, 16), 100, np.uint8)) for _ in range(8)]

    def count_correct_patches():
        return sum(
            pixels[patch.highlight].mean() > 160 and pixels[patch.shadow].mean() < 50
            for patch, pixels in zip(patches, model.inpaint(patches, range(8)), strict=True)
        )

    assert count_correct_patches() == 0
    examples = [create_simple_patch(rng) for _ in range(640)]
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, barebones=True)
    trainer.fit(model, DataLoader(examples, 8, collate_fn=partial(collate_patches, ["a"])))
    assert count_correct_patches() == len(patches)


def test_patch_encoding_round_trips_and_conditioning_excludes_object_pixels(patch_sampler):
    patch = patch_sampler(np.random.default_rng(0))
    assert (patch.decode(patch.encode()) == patch.pixels).mean() > 0.99
    modified = replace(patch, pixels=np.where(patch.inpainting_mask, 255, patch.pixels).astype(np.uint8))
    assert (modified.get_conditioning() == patch.get_conditioning()).all()


def test_inpaint_depends_on_seed_and_class_but_not_on_batch(generator, patch_sampler):
    first, second = (patch_sampler(np.random.default_rng(seed)) for seed in range(2))
    other_label = "cylinder" if first.instance.label == "cone" else "cone"
    relabeled = replace(first, instance=replace(first.instance, label=other_label))
    (unbatched,) = generator.inpaint([first], [5], "ddim", 4)
    _, batched, reseeded, other_class = generator.inpaint([second, first, first, relabeled], [1, 5, 6, 5], "ddim", 4)
    assert np.abs(unbatched.astype(int) - batched).max() <= 1
    assert (unbatched != reseeded).mean() > 0.1
    assert (unbatched != other_class).any()


def test_placement_blends_pixels_inside_mask_on_free_seabed(patch_sampler):
    for seed in range(40):
        placement = sample_placement(patch_sampler, np.random.default_rng(seed))
        image, (instance, *neighbors) = placement.blend(np.full_like(placement.patch.pixels, 255))
        mask = instance.mask.to_array((0, 0, *image.shape[::-1]))
        assert np.percentile(image[mask], 5) > 230
        assert (image != placement.image).sum() < 3.5 * mask.sum()
        assert placement.image[mask].mean() > 15  # not the water column
        assert not any(get_box_area(intersect_boxes(instance.box, neighbor.box)) for neighbor in neighbors)


def test_placement_avoids_pixels_without_data(patch_sampler):
    for view in patch_sampler.scene_sampler.views:
        patch_sampler.scene_sampler.read_pixels(view)[:128] = 0
    placements = [sample_placement(patch_sampler, np.random.default_rng(seed)) for seed in range(60)]
    for placement in placements:
        mask = placement.patch.instance.mask.apply_affine(placement.to_image)
        assert placement.replaces_object or placement.image[mask.to_array((0, 0, *placement.image.shape[::-1]))].all()
    assert sum(placement.replaces_object for placement in placements) < 5


def test_ema_converges_from_initial_weights_within_100_steps():
    update_average, average = create_ema_callback()._kwargs["multi_avg_fn"], torch.zeros(1)
    for update_count in range(100):
        update_average([average], [torch.ones(1)], update_count)
    assert average > 0.999


def test_generate_writes_coco_with_source_scenes(smoke_run_directory, tmp_path):
    for name, count in (("three", 3), ("five", 5)):
        syn2real.generate("models:/generator/1", smoke_run_directory / "dataset", tmp_path / name, count=count, seed=1)
    coco = COCO(tmp_path / "five/annotations.json")
    training_digests = {scene.digest for scene in open_dataset(smoke_run_directory / "dataset").get_split("train")}
    assert set(coco.dataset["info"]["syn2real"]["drew_on"]) == training_digests
    assert len(coco.imgs) == 5
    for image_id, image in coco.imgs.items():
        (inpainted,) = (annotation for annotation in coco.imgToAnns[image_id] if annotation.get("is_painted"))
        assert image["background"] in training_digests
        assert coco.annToMask(inpainted).sum() == inpainted["area"] > 20
    first, second = (read_grayscale(tmp_path / name / coco.imgs[3]["file_name"]) for name in ("three", "five"))
    assert np.abs(first.astype(int) - second).max() <= 1  # an image does not depend on `count`
