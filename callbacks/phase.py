"""A phase boundary with no other effect."""

from typing_extensions import override

from lightning_interventions.phases import declare_phase

from .base import Scheduled
from .clock import When
from .coordinator import Coordinator
from .schedule import EventSchedule


class Phase(Scheduled):
    """Start a new phase at `at`. Under `InterventionStrategy` the optimizers start afresh there."""

    def __init__(self, at: When, reason: str = "declared") -> None:
        super().__init__(EventSchedule.parse(at), reason=str(reason))
        self.reason = str(reason)

    @override
    def act(self, run: Coordinator) -> None:
        if self.event_schedule.due(run.clock, self.state):
            declare_phase(run.trainer, self.reason)
            self.event_schedule.advance(run.clock, self.state)
