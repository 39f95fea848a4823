# A template: which source of synthetic objects helps, and does it help more when labels are fewer?
# Run it on your waterfalls with --data. For other images, remove `rendered`.
data: simulated
settings: {experiment: scarcity, dataset: {test: 0.25}}
sources:
  rendered: {make: rendered}
  pasted: {make: pasted}
  painted: {make: generated, count: 1000}
mixes: [real, real+rendered+pasted, real+painted]
arms:
  25 objects a class: {dataset: {train_objects: 25}}
  all objects: {}
judge_by: box_ap50
