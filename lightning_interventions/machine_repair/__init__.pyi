from .cases import Recipe as Recipe
from .cases import make_cases as make_cases
from .machine import Machine as Machine
from .machine_file import load_machine as load_machine
