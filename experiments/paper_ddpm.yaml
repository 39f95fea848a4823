# The same training as paper_ddim.yaml, with its grids and scores by DDPM's 1,000 steps.
model: generator
dataset: {train_objects: 100}
generator: {name: unet-ddpm, network: unet, epochs: 200, batch_size: 16, learning_rate: 2.0e-3, channels: [16, 32, 64, 112], sampler: ddpm}
quality: {monitored_samples: 16}
