# What every command shares.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

runs: runs # the parent of derived folders
out: null # by default, derived from the keys that affect the result

hydra:
  # A run has a folder of its own, so Hydra writes nothing for it.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${runs}/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: .
  job:
    chdir: false
