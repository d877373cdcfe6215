from lightning_interventions.machine_repair.choices import ARMS as ARMS

from .arms import features as features
from .baselines import gradient_repair as gradient_repair
from .baselines import lattice_search as lattice_search
from .constraints import Constraints as Constraints
from .controller import Controller as Controller
from .draft import Draft as Draft
from .gates import check_gates as check_gates
from .lattice import consequences as consequences
from .leaks import audit as audit
from .module import ControllerModule as ControllerModule
from .sealing import seal as seal
