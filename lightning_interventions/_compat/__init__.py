"""Every private name of Lightning, torch and Hydra that the package relies on."""
