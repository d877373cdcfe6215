"""Lists the packages, which setup.cfg cannot find where two of them are installed under another name."""

from setuptools import find_packages, setup

OWN_NAME = find_packages(include=["lightning_interventions*", "quantum_ext*"])
NESTED = find_packages(include=["callbacks*", "conf*"])

setup(packages=[*OWN_NAME, *(f"lightning_interventions.{name}" for name in NESTED)])
