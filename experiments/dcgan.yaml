# The paper's DCGAN. Add --dataset.only_class for one generator a class, as there.
model: generator
dataset: {train_objects: 100}
generator: {name: dcgan, network: dcgan, epochs: 50, batch_size: 16, learning_rate: 2.0e-4, channels: [64, 128, 256, 512]}
