# The paper's unconditional UNet, with its grids and scores by DDIM. The paper gives no size or learning rate.
model: generator
dataset: {train_objects: 100}
generator: {name: unet, network: unet, epochs: 200, batch_size: 16, learning_rate: 2.0e-3, channels: [16, 32, 64, 112], ddim_steps: 50}
