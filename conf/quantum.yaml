# A null takes the task's own default, which docs/quantum.md lists.
defaults:
  - common
  - _self_

task: transport # or phase, conversion
time: null
points: 101 # on the curve of success against time
source: null # a node's name; by default the first
target: null # by default the last
sink_rate: 1.0 # transport drains the target into a sink at this rate; 0 reads the target itself
seed: 0 # of the random shape, the disorder and the shots

network:
  file: null # a table of edges, .json or .npz; otherwise the next four keys build one
  shape: null # chain, ring, star, complete or random
  size: null
  coupling: null
  rate: null # along each edge, both ways
  dephasing: null # on every node; it replaces a file's own

calibration: # of the contrast, in the phase and conversion tasks
  preparation: 0.01
  channel: 0.01
  measurement: 0.01
  delta: 0.05
  shots: 2000 # in each arm

study:
  families: [regrowth, noise, modulation] # [] runs the task alone
  kind: couplings # or rates: what is pruned and regrown
  prune: null # a count; by default a quarter of the edges, rounded up
  regrow: null # a list of counts; by default one, half and all
  noise:
    schedule: [0.5, 0.25, 0.0] # dephasing added in equal parts of the time
    controls: [couplings, link] # also detuning, dephasing and rates
    limits: [0.1, 0.5]
  modulation:
    controls: [dephasing, link]
    strengths: [0.1, 0.5]
  challenge: { coupling_scale: 0.8, rate_scale: 1.0, dephasing: 0.2, disorder: 0.0 }
  exact_up_to: 16 # levels, at most 32; larger networks get the bounds alone

fresh: false # set earlier results aside and start again

hydra:
  help:
    template: |
      Runs a task, and a study of interventions, on a quantum stochastic network.
      Try: interventions quantum task=conversion
           interventions quantum -m network.file=edges.csv network.dephasing=0,0.1,1

      Keys (key=value):

      $CONFIG
