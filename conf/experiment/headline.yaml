# @package _global_
# The published setting of each family, which is also the default.
recipe_for: study
regrowth:
  fraction: 0.5
noise:
  epochs: 100
modulation:
  damping: 0.7
