import subprocess
import sys

SCRIPT = """
from lightning_interventions.callbacks import Pruning
import lightning.pytorch, pytorch_lightning

for namespace in (lightning.pytorch, pytorch_lightning):
    pruning = Pruning(0.9)
    assert pruning in namespace.Trainer(callbacks=pruning, logger=False).callbacks
"""


def test_either_trainer_takes_a_callback_outside_a_list():
    # In a new process, since the order of the imports matters.
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=240)
