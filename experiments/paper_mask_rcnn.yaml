# The paper's Mask R-CNN, which needs a GPU. Add synthetic data with --mix, and --detector.use_real false for that alone.
model: detector
detector: {name: paper-detector, network: resnet50_fpn, epochs: 50, batch_size: 4, learning_rate: 1.0e-4, threshold: 0.5}
