# The detector. Add synthetic data with --mix.
model: detector
