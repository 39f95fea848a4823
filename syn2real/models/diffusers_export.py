"""Exporting a diffusion model as a diffusers pipeline directory."""

import shutil
from pathlib import Path
from typing import Any

from syn2real.files import read_json, write_json
from syn2real.models import pipeline
from syn2real.models.diffusion import (
    COSINE_SCHEDULE,
    LINEAR_SCHEDULE,
    TIMESTEPS,
    UnconditionalDiffusion,
    create_scheduler,
)
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.transforms.patches import ENCODING_GAIN, INPAINTING_MARGIN_PX

PIPELINE_FORMAT_VERSION = 1


def write_pipeline(model: InpaintingDiffusion | UnconditionalDiffusion, directory: Path) -> None:
    """Write the UNet as safetensors, the scheduler, and the pipeline's code.

    Args:
        model: Its default sampler and step count become the pipeline's.
        directory: The pipeline's directory.
    """
    steps = model.ddim_steps if model.sampler == "ddim" else TIMESTEPS
    encoding: dict[str, Any] = {"format": PIPELINE_FORMAT_VERSION, "steps": steps}
    if isinstance(model, InpaintingDiffusion):
        schedule, sample_size = COSINE_SCHEDULE, model.patch_size[::-1]
        encoding |= {"classes": model.classes, "gain": ENCODING_GAIN, "margin_px": INPAINTING_MARGIN_PX}
    else:
        schedule, sample_size = LINEAR_SCHEDULE, (model.image_px, model.image_px)
        encoding |= {"mean": model.mean, "gain": model.gain}
    model.unet.register_to_config(sample_size=sample_size)
    for parameter in model.unet.parameters():  # safetensors cannot store channels-last tensors
        parameter.data = parameter.data.contiguous()
    pipeline_class = pipeline.SonarDiffusionPipeline
    pipeline_class(model.unet, create_scheduler(schedule, model.sampler), encoding).save_pretrained(directory)
    shutil.copyfile(pipeline.__file__, directory / "pipeline.py")
    index_path = directory / "model_index.json"
    write_json(index_path, read_json(index_path) | {"_class_name": ["pipeline", pipeline_class.__name__]})
