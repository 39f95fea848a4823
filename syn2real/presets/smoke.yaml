# Proves in seconds, with no download, that every stage runs. Its models find nothing.
smoke: true
synthetic: 8
control: false
dataset: {simulated_scenes: 10}
generator: {steps: 4, batch_size: 4, channels: [8, 16], ddim_steps: 2}
detector: {steps: 4, batch_size: 4, pretrained: false}
adaptation: {steps: 2, suspect_score: 0.9, rendered_objects: 30}
quality: {features: pixels, monitored_samples: 4}
