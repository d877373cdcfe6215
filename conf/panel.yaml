defaults:
  - train
  - _self_
  - override hydra/launcher: joblib

exploratory: false # true lets any key change, and can never pass the protocol
prerequisites: null # a file that declares the two earlier gates passed
frozen: null # the folder of the ten frozen depth-20 records
stage: main # or frozen, which makes those ten
dry_run: false # only print what would run

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: bp,dfa,kp,dynamic
      depth: 20,32,56
      seed: 10,11,12,13,14
  help:
    template: |
      Runs the protocol's 60 training runs, and then its gate: interventions panel prerequisites=gates.yaml frozen=FOLDER
      A panel of your own: interventions panel exploratory=true experiment=quickstart depth=8,14,20 seed=1,2,3
      Run it again to go on. method, depth and seed take lists, and are by default the protocol's.

      Choices (group=choice; gaussians, headline and grid are for `interventions study`):

      $APP_CONFIG_GROUPS
      Keys (key=value):

      $CONFIG
