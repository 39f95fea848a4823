# The paper's Tables I, II and III, on the public Santos set, with MILCO and NOMBO in place of its two shapes.
# SUIM is not downloaded for you: put it in the folder `suim`. Without it, only its own steps fail.
data: [santos/2015, santos/2017, santos/2021]
test: [santos/2010, santos/2018]
optical: suim
seeds: [0, 1, 2]
share_generators: true  # on a CPU, each UNet and its DDPM samples take an hour

settings:
  experiment: paper
  dataset: {chip_px: 64, only_class: MILCO, train_objects: 100, test_objects: 100}
  generator: {network: unet, epochs: 200, batch_size: 16, learning_rate: 2.0e-3, channels: [16, 32, 64, 112], ddim_steps: 50}
  detector: {network: small, threshold: 0.5, use_range: false}
by_preset:  # `steps` is what the three sources together get in those epochs
  gpu: {detector: {network: resnet50_fpn, epochs: 50, steps: 7500, batch_size: 4, learning_rate: 1.0e-4}}
  cpu: {detector: {epochs: 8, steps: 600, batch_size: 8}}

sources:
  Original: {make: augmented, count: 200}
  DDPM: {make: generated, count: 200, generator: {sampler: ddpm}}
  DDIM: {make: generated, count: 200, generator: {sampler: ddim}}
  DCGAN:
    make: generated
    count: 200
    generator: {network: dcgan, epochs: 50, learning_rate: 2.0e-4, channels: [64, 128, 256, 512]}
  Noisy original: {make: noisy, of: Original, by: 0.1}  # the paper puts DDIM's extra noise at about 10%
  Noisy DDPM: {make: noisy, of: DDPM, like: DDIM, by: 0.1}  # matched to DDIM; or, if DDIM is no noisier, that 10%

compare: [DDPM, DDIM, DCGAN]
classes: [MILCO, NOMBO]

mixes: [Original, DDPM, DDIM, DDIM+Original, DDPM+Original, DDPM+DDIM, DDPM+DDIM+Original, Noisy original, Noisy DDPM]
arms:
  equal epochs: {}  # as in the paper, so larger mixes get more steps
  equal steps: {detector: {epochs: null}}
contrasts: [[DDIM, DDPM], [DDIM+Original, DDPM+Original], [Noisy DDPM, DDPM]]
judge_by: box_ap50  # AUPC is given beside it, but ignores misses: a detector that finds one object can win it
