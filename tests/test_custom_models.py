"""Models of a user's own, named by class path."""

import csv
import sys
from pathlib import Path

import pytest
import yaml
from processes import EXPERIMENTS

import syn2real
from syn2real.tracking.store import create_client

SOURCE = """
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from syn2real.models import Detector, UnconditionalGenerator


class TinyFasterRCNN(Detector):
    def __init__(self, width=4, **kwargs):
        super().__init__(**kwargs)
        backbone = torch.nn.Conv2d(3, width, 8, 8)
        backbone.out_channels = width
        anchors = AnchorGenerator(((20,),), ((0.5,),))
        self.network = FasterRCNN(
            backbone, len(self.classes) + 1, 64, 64, rpn_anchor_generator=anchors, box_detections_per_img=3
        )

    def forward(self, images, targets=None):
        return self.network(images, targets)


class MeanImage(UnconditionalGenerator):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mean = torch.nn.Parameter(torch.zeros(self.image_px, self.image_px))

    def training_step(self, batch):
        return (batch - self.mean).square().mean()

    def validation_step(self, batch):
        self.log("validation/loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def sample(self, seeds, sampler=None, ddim_steps=None):
        return (127.5 * (self.mean.detach() + 1)).byte().expand(len(seeds), -1, -1).cpu().numpy()
"""


@pytest.fixture(autouse=True)
def write_user_module(use_temporary_directory, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("user_models.py").write_text(SOURCE)
    yield
    sys.modules.pop("user_models", None)


def test_custom_models_train_are_tracked_and_join_a_study(capsys):
    custom_detector = {"class_path": "user_models.TinyFasterRCNN", "init_args": {"width": 2}}
    study = {
        "data": "simulated",
        "preset": "smoke",
        "seeds": [0],
        "settings": {"dataset": {"test": 0.2, "chip_px": 64}, "detector": {"backbone": "test_resnet", "steps": 2}},
        "sources": {
            "mean": {
                "make": "generated",
                "count": 4,
                "generator": {"network": "unet", "class_path": "user_models.MeanImage"},
            }
        },
        "compare": ["mean"],
        "mixes": ["real"],
        "arms": {"built-in": {}, "custom": {"detector": custom_detector}},
    }
    Path("study.yaml").write_text(yaml.safe_dump(study))
    syn2real.study("study.yaml", "out")
    with Path("out/results.csv").open() as file:
        run_ids = {row["arm"]: row["run_id"] for row in csv.DictReader(file)}
    built_in, custom = (create_client().get_run(run_ids[arm]).data for arm in ("built-in", "custom"))
    assert (built_in.params["detector.class_path"], custom.params["model.width"]) == ("None", "2")
    assert {"train/loss_box_reg", "test/pd_1", "test/mask_ap50"} <= custom.metrics.keys()
    assert syn2real.load_model("models:/study-unet-all-classes@best").mean.median() < 0  # sonar chips are dark

    (path,) = (path for path in Path("out/steps").glob("*/detector.ckpt") if b"TinyFasterRCNN" in path.read_bytes())
    image = next(Path("out/steps").glob("data-*/dataset/images/*.png"))
    assert len(syn2real.predict(image, path, "contacts", min_score=0).read_text().splitlines()) > 1
    with pytest.raises(syn2real.errors.InputError, match="only the dense or small detector"):
        syn2real.export(path, "onnx")

    Path("user_models.py").write_text(SOURCE + "# edited\n")
    capsys.readouterr()
    syn2real.study("study.yaml", "out", dry_run=True)
    stale = [
        line.split()[2].partition("-")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("to do")
    ]
    assert sorted(stale) == ["detector", "generator", "quality", "samples"]

    Path("user_models.py").unlink()
    del sys.modules["user_models"]
    with pytest.raises(
        syn2real.errors.InputError, match=r"detector\.ckpt: .*cannot import user_models\.TinyFasterRCNN"
    ):
        syn2real.load_model(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--detector.class_path", "user_models.Missing"], "cannot import user_models.Missing"),
        (["--detector.class_path", "user_models.MeanImage"], "must be a subclass of syn2real.models.Detector"),
        (["--detector.class_path", "pathlib.Path"], "must be a subclass of syn2real.models.Detector"),
        (["--detector.class_path", "pip.__main__.Model"], "not in __main__"),
        (["--detector.class_path", "Model"], "a dotted path"),
        (["--detector.init_args", "{width: 2}"], "needs detector.class_path"),
        (["--detector.class_path", "user_models.TinyFasterRCNN", "--detector.init_args", "{depth: 2}"], "'depth'"),
    ],
)
def test_invalid_custom_model_gives_one_line(run_expecting_error, chips, options, expected):
    assert expected in run_expecting_error(
        "train", EXPERIMENTS / "mask_rcnn.yaml", "--data", chips, "--preset", "smoke", *options
    )
    assert not Path("mlruns").exists()
