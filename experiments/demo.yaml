# The whole job on simulated scenes, cut to a few minutes on two cores. Its models have names of their own,
# so that a demo never takes the aliases of real ones.
experiment: demo
synthetic: 300
control: false
dataset: {test: 0.2}
generator: {name: demo-generator, steps: 500}
detector: {name: demo-detector, steps: 600, batch_size: 16, false_alarms_per_scene: 0.1}
