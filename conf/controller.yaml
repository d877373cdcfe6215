# These defaults are the protocol of docs/controller.md. A result lists every key in which it departs from them.
defaults:
  - common
  - _self_
  - hardware: auto

seed: [10, 11, 12] # each has its own training machines, test machines and first weights
arms: [full, shuffled, one_step, commutative, unsigned, fixed_cycle, widened]
width: 16 # the size of a candidate's encoding
memory: 16 # the size of a row's memory between cycles
cycles: 6 # at most 8
epochs: 5
batch_size: 8
lr: 0.01
clip_norm: 1.0 # the limit on the gradient's norm, or null
threads: 1

train:
  count: 1024 # machines
  states: 8
  actions: 3
  observers: 2
  answers: 4
  traces: 80 # for each machine
  longest: 5 # the most actions in a trace
  faults: 4 # deep faults in each machine; each shares a trace with another
  withheld: 2 # null transitions that the traces determine
unseen: { count: 256, states: 8, actions: 3, observers: 2, answers: 4, traces: 80, longest: 5, faults: 4, withheld: 2 }
larger: { count: 96, states: 12, actions: 3, observers: 2, answers: 4, traces: 120, longest: 5, faults: 6, withheld: 2 }

gates:
  deep_faults: 672 # machines of one fault, all of which the non-learned search must recover
  audited: 128 # machines in the leak audit

resume: false # keep earlier results although the source code has changed
fresh: false # set earlier results aside and start again
progress_bar: true

hydra:
  help:
    template: |
      Fits the repair controller and its controls, and compares them with the non-learned search.
      A short try: interventions controller seed=10 arms=[full] epochs=1

      Keys (key=value):

      $CONFIG
