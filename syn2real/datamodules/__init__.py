"""LightningDataModules for sonar images, SUIM photographs, and mixes of real and synthetic data."""

from syn2real.datamodules.base import InputSpec
from syn2real.datamodules.mixed import MixedDataModule
from syn2real.datamodules.sonar import SonarDataModule
from syn2real.datamodules.suim import SUIMDataModule

__all__ = ["InputSpec", "MixedDataModule", "SUIMDataModule", "SonarDataModule"]
