# The objects that are rendered unless `detector.targets_file` names others. Sizes are in metres.
targets:
  - {name: cylinder, shape: cylinder, length: [0.9, 3.0], width: [0.25, 0.6], burial: [0, 0.5], weight: 5}
  - {name: cone, shape: cone, length: [0.6, 1.5], height: [0.2, 0.55], burial: [0, 0.2], weight: 1.3}
  - {name: wedge, shape: wedge, length: [0.6, 2.0], width: [0.4, 1.1], height: [0.2, 0.6], burial: [0, 0.2]}
  - {name: sphere, shape: sphere, length: [0.4, 1.0], burial: [0.1, 0.5], weight: 0.7}
  - {name: tyre, shape: tyre, length: [0.7, 1.5], height: [0.15, 0.4], burial: [0, 0.3], weight: 0.7}
  - {name: rock, shape: rock, length: [0.7, 2.2], height: [0.25, 0.75], weight: 1.3}
