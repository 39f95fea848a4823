# How many labels do synthetic objects replace? Trained on three years of the public Santos set, and tested on two others.
# Every mix but `real` also has the test images, with their labels unread, as its site.
data: [santos/2015, santos/2017, santos/2021]
test: [santos/2010, santos/2018]
preset: cpu  # on a GPU too, so that the figures are those of the default on two cores
settings: {experiment: benchmark}
vary_subsets: true

sources:
  rendered: {make: rendered}
  pasted: {make: pasted}

mixes: [real, real+own site+pasted, real+own site+rendered, real+own site+rendered+pasted, real+rendered+pasted, own site+rendered]
judge_by: pd_1

arms:  # train_objects limits each of the two classes
  about 25 labels:
    dataset.train_objects: 13
    mixes: [real, real+own site+pasted, real+own site+rendered, real+own site+rendered+pasted, real+rendered+pasted]
  no labels: {mixes: [own site+rendered]}
  all labels:
    mixes: &mixes [real, real+own site+pasted, real+own site+rendered, real+own site+rendered+pasted]
  about 10 labels: {dataset.train_objects: 5, mixes: *mixes}
  about 100 labels: {dataset.train_objects: 50, mixes: *mixes}
