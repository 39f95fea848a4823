# benchmark.yaml in the other direction, which has fewer objects to train on and more to test on.
extends: benchmark.yaml
data: [santos/2010, santos/2018]
test: [santos/2015, santos/2017, santos/2021]

arms:
  about 25 labels:
    dataset.train_objects: 13
    mixes: &mixes [real, real+own site+pasted, real+own site+rendered, real+own site+rendered+pasted]
  no labels: {mixes: [own site+rendered]}
  all labels: {mixes: *mixes}
  about 10 labels: {dataset.train_objects: 5, mixes: *mixes}
