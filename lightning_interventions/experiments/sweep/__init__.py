"""Any command's sweep, on Hydra's launchers. Nothing here imports torch."""
