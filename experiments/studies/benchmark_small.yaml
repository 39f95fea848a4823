# The detector with anchors on benchmark.yaml's data, with all labels, adapted to a site with inpainted objects.
data: [santos/2015, santos/2017, santos/2021]
test: [santos/2010, santos/2018]
preset: cpu
settings: {experiment: benchmark, detector.network: small}
share_generators: true

sources:
  painted: {make: generated, count: 1000}

mixes: [real, real+site+painted]
judge_by: pd_1
