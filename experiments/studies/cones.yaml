# The paper's study on simulated truncated cones, whose masks are exact. It needs no data of yours.
extends: paper.yaml
data: simulated
test: []
optical: null
classes: [cone]
settings:
  experiment: cones
  dataset: {only_class: cone, test: 0.33, simulated_scenes: 280}
