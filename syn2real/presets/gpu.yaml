# Larger and longer than the defaults. Not yet run on a GPU.
generator: {steps: 4000, batch_size: 64, learning_rate: 1.0e-3, channels: [32, 64, 96], ddim_steps: 20}
detector: {steps: 3000}
adaptation: {steps: 1200}
