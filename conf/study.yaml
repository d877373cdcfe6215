defaults:
  - common
  - _self_
  - data: gaussians
  - hardware: auto
  - experiment: null

seed: 0 # or a list, such as [0,1,2,3,4]
model: null # mlp or resnet; by default mlp for data=gaussians, and resnet for images
widths: null # the MLP's hidden layers; by default [512,512,256]
depth: null # the ResNet's; by default 20

# The baseline: train by Adam, then prune by magnitude.
epochs: 20
lr: 1.0e-3
batch_size: 128
sparsity: 0.95
allocation: layer # or global, erk; for the challenge too
include: null # name patterns of the modules to prune and regrow
exclude: null # name patterns of those to leave dense
sites: null # name patterns of the modules after which noise and modulation act; by default the hidden activations

# The families. Any key may be a list, which gives a candidate for each combination. null leaves a family out.
regrowth:
  fraction: 0.5 # of each layer's pruned weights
  epochs: 15
  lr: 5.0e-4
  std: 0.03 # of the grown weights' values
  scoring_batches: 30
noise:
  start: 0.5
  end: 0.0
  epochs: 100
  lr: 1.0e-5
modulation:
  damping: 0.7
  activation: tanh # or relu; null keeps the model's own
  epochs: 10
  lr: 5.0e-4
signed_regrowth:
  fraction: null # give one to add this family
  epochs: 15
  lr: 5.0e-4
  step_size: 0.1
  scoring_batches: 30

stress: # xi is noise on the input, sigma after each activation
  combined: {xi: 1.0, sigma: 0.5}
  extreme: {xi: 0.0, sigma: 2.5}
  profile: [0.5, 1.0, 1.5]
challenge: 0.4 # the fraction of the active weights that the challenge prunes
certificate:
  delta: 0.01
  sigmas: [0.002, 0.05] # where certified and measured accuracy are compared
delta: 0.05 # the chance that any accuracy is further from the truth than the radius

target: null # a displacement, or a list, to which each family is tuned
tolerance: 0.05 # as a fraction of the target
match_on: weight_displacement # or l2_displacement, rms_displacement
limits: # a candidate that exceeds one of these is not matched
  steps: null
  examples: null
  births: null # weights grown
  bias_change: null
  damping_change: null
  noise_change: null
search: # the key that each family varies
  trials: 12
  regrowth: fraction
  noise: lr
  modulation: damping
  signed_regrowth: fraction
calibration: # your own bounds on each family's response, to rank at exactly the target
  slope: null
  error: 0.0

execution: auto # or eager, tuned
threads: null # for each candidate; by default 1 for data=gaussians, or else every core
workers: null # candidates at a time; by default as many as the cores allow
resume: false # go on although the source code has changed
fresh: false # set earlier results aside and start again
progress_bar: true

hydra:
  help:
    template: |
      Prunes a network, then compares regrowth, noise and modulation: interventions study experiment=headline
      Add target=0.002 to compare them at one displacement, and seed=[0,1,2] for several seeds.

      Choices (group=choice):

      experiment: headline, grid
      data: gaussians, cifar10, digits, folder
      hardware: any, auto, cpu, timan107

      Keys (key=value):

      $CONFIG
