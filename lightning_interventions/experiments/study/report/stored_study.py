"""A stored study, read for its page and its summary."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from lightning_interventions.experiments.study.results import BASELINE, FAMILIES, Record, value


def listing(names: Iterable[object]) -> str:
    *rest, last = map(str, names)
    return f"{', '.join(rest)} and {last}" if rest else last


@dataclass(frozen=True)
class Setting:
    """One candidate's records, one for each seed."""

    records: list[Record]

    @property
    def label(self) -> str:
        return self.records[0]["label"]

    @property
    def family(self) -> str:
        return self.records[0]["family"]

    def values(self, path: str) -> list[Any]:
        return [found for record in self.records if (found := value(record, path)) is not None]

    def mean(self, path: str) -> float | None:
        return fmean(found) if (found := self.values(path)) else None


def _settings(records: Iterable[Record]) -> list[Setting]:
    by_name = defaultdict(list)
    for record in records:
        by_name[record["name"]].append(record)
    return [Setting(own) for own in by_name.values()]


@dataclass(frozen=True)
class Study:
    results: Record

    @property
    def config(self) -> Record:
        return self.results["config"]

    @property
    def seeds(self) -> list[int]:
        return [entry["seed"] for entry in self.results["shared_targets"]]

    @property
    def families(self) -> list[str]:
        tried = {each["family"] for each in (*self.results["candidates"], *self.results["diverged"])}
        return [name for name in FAMILIES if name in tried]

    @property
    def targets(self) -> list[float]:
        """Those that the user declared, or else those at which the families happen to meet."""
        return list(dict.fromkeys(match["target"] for match in self.results["matches"]))

    @cached_property
    def settings(self) -> list[Setting]:
        """The baseline and the listed candidates. A search's trials differ from seed to seed."""
        return _settings(record for record in self.results["candidates"] if record["origin"] == "listed")

    @cached_property
    def compared(self) -> list[Setting]:
        """Those, and the trials that matched a target."""
        matched = (each for each in self.results["matches"] if each["status"] == "matched")
        chosen = {(each["seed"], name) for each in matched for name in each["nearest"].values()}
        return _settings(r for key, r in self._by_name.items() if r["origin"] == "listed" or key in chosen)

    @cached_property
    def leaders(self) -> list[Setting]:
        """The baseline, and each family's best setting under combined stress."""
        rivals = ([each for each in self.settings if each.family == name] for name in (BASELINE, *self.families))
        return [max(own, key=lambda s: (len(s.records), s.mean("acute.combined"))) for own in rivals if own]

    @cached_property
    def _by_name(self) -> dict[tuple[int, str], Record]:
        return {(record["seed"], record["name"]): record for record in self.results["candidates"]}

    def candidate(self, seed: int, name: str) -> Record:
        return self._by_name[seed, name]

    def displacement(self, record: Record) -> float:
        return record["budget"][self.config["match_on"]]

    def certified(self, fraction: float) -> float:
        """The accuracy that is guaranteed when this fraction of the sample is certified."""
        return max(fraction - self.config["certificate"]["delta"] - self.results["radius"], 0.0)
