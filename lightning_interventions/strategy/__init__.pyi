from .devices.hardware import claim_hardware as claim_hardware
from .devices.policy import DevicePolicy as DevicePolicy
from .mixin import InexactResumeWarning as InexactResumeWarning
from .resume.signals import Interrupted as Interrupted
from .strategies import InterventionStrategy as InterventionStrategy
