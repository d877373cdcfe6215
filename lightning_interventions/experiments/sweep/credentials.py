"""Takes a sweep's credentials to its jobs through memory or the environment, and never through a file."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from lightning_interventions.errors import InterventionError
from lightning_interventions.redaction import known_credentials, learn_credentials, redact

VARIABLE = "INTERVENTIONS_CREDENTIALS"


@dataclass
class Credentials:
    environment: dict[str, str] = field(default_factory=dict)
    """Hydra's `hydra.job.env_set`."""
    values: list[Any] = field(default_factory=list)
    known: list[tuple[str, str]] = field(default_factory=known_credentials)

    def take_out(self, config: Any) -> Any:
        """`config` with a numbered placeholder for each value that `redact` would change."""
        return self._with_placeholders(config, redact(config))

    def put_back(self, config: Any) -> Any:
        learn_credentials(self.known)
        return self._with_values(config)

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_variable(cls) -> Self:
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))

    def _with_placeholders(self, value: Any, redacted: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_placeholders(item, redacted[key]) for key, item in value.items()}
        if value == redacted:
            return value
        if value not in self.values:
            self.values.append(value)
        return f"<credential {self.values.index(value)}>"

    def _with_values(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_values(item) for key, item in value.items()}
        if not (isinstance(value, str) and (placeholder := re.fullmatch(r"<credential (\d+)>", value))):
            return value
        if not self.values:
            raise InterventionError(f"The job needs a credential: let the launcher pass on the variable {VARIABLE}.")
        return self.values[int(placeholder[1])]
