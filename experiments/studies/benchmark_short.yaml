# The default mix at three points of benchmark.yaml's curve. It shares that study's steps, if given the same --out.
extends: benchmark.yaml

arms:
  about 25 labels: {dataset.train_objects: 13, mixes: [real, real+own site+rendered+pasted]}
  no labels: {mixes: [own site+rendered]}
  all labels: {mixes: [real+own site+rendered+pasted]}
