"""Preprocessing, cropping and augmentation of scenes."""
