from .files.loading import load_machine as load_machine
from .machine import Machine as Machine
from .synthetic.cases import Recipe as Recipe
from .synthetic.cases import make_cases as make_cases
