# Variations on benchmark.yaml's arms. 1,200 steps overfit 26 labels, so that control is repeated with fewer.
extends: benchmark.yaml

arms:
  about 25 labels, 300 steps: {dataset.train_objects: 13, detector.steps: 300, mixes: [real]}
  all labels: {mixes: [real]}
  all labels, finer scale: {dataset.object_px: 27, mixes: [real+own site+rendered+pasted]}
