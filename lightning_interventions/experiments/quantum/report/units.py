"""The units of a result's numbers, and how they are written."""

from typing import Any, NamedTuple

_TIMES = ("time",)
_RATES = ("sink_rate", "network.rate", "network.dephasing", "network.loss", "study.challenge.dephasing")
_ENERGIES = ("network.coupling", "study.challenge.disorder")


class Units(NamedTuple):
    """Each is empty if the network declares none."""

    energy: str = ""
    time: str = ""
    rate: str = ""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Units":
        return cls(energy, "ps", "1/ps") if (energy := config.get("network.units")) else cls()

    def of_keys(self) -> dict[str, str]:
        groups = ((_TIMES, self.time), ((*_RATES, "study.noise.schedule"), self.rate), (_ENERGIES, self.energy))
        return {key: unit for keys, unit in groups for key in keys if unit}

    def of_control(self, name: str) -> str:
        return {"link": self.energy, "detuning": self.energy, "dephasing": self.rate}.get(name, "")

    @property
    def time_label(self) -> str:
        return f"time ({self.time})" if self.time else "time"


def quantity(value: float, unit: str, spec: str = "g") -> str:
    return f"{value:{spec}} {unit.replace('1/', 'per ')}".rstrip()
