# Real data against mixes, on forward-looking sonar with masks that people drew.
# experiments/watertank_to_coco.py writes these two directories.
data: watertank/train
test: watertank/test
settings:
  experiment: watertank
  generator: {steps: 1500}
  detector: {steps: 1000}
sources:
  pasted: {make: pasted}
  painted: {make: generated, count: 500}
mixes: [real, real+pasted, real+painted]
judge_by: mask_ap
