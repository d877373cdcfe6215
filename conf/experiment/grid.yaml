# @package _global_
# The 31 published candidates.
recipe_for: study
regrowth:
  fraction: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
noise:
  epochs: [10, 20, 30, 40, 50, 60, 80, 100, 120, 150, 200]
modulation:
  damping: [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9]
