# The paper's seven mixes at toy size, with no download. It shows that every step runs, and nothing else.
data: simulated
preset: smoke
seeds: [0]

settings:
  experiment: smoke
  dataset: {simulated_scenes: 40, test: 0.25, chip_px: 32, object_px: 12, only_class: cone}
  generator: {network: unet, steps: 150, batch_size: 8, image_px: 32, ddim_steps: 10}
  detector: {network: small, backbone: test_resnet, steps: 40, threshold: 0.3}
labeller: {detector: {steps: 60}}

sources:
  Original: {make: augmented, count: 12}
  DDPM: {make: generated, count: 12, generator: {sampler: ddpm}}
  DDIM: {make: generated, count: 12, generator: {sampler: ddim}}
  DCGAN: {make: generated, count: 12, generator: {network: dcgan, steps: 20}}

compare: [DDPM, DDIM, DCGAN]
mixes: [Original, DDPM, DDIM, DDIM+Original, DDPM+Original, DDPM+DDIM, DDPM+DDIM+Original]
judge_by: aupc
