# The same training as ddim.yaml, with its grids drawn by DDPM's 1,000 steps.
model: generator
generator: {name: generator-ddpm, sampler: ddpm}
quality: {monitored_samples: 16}
