"""A user's folder of config files, as a source that Hydra can search."""

import io
import re
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from lightning_interventions.errors import InterventionError

SUFFIXES = (".yaml", ".yml")


def config_file(folder: str | Path, config_path: str) -> Path | None:
    names = [config_path] if config_path.endswith(SUFFIXES) else [config_path + suffix for suffix in SUFFIXES]
    return next((file for name in names if (file := Path(folder, name)).is_file()), None)


class ConfigFolder(ConfigSource):
    """Hydra's own source overlooks `# @package` after a byte-order mark, a `---` or another comment."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def load_config(self, config_path: str) -> ConfigResult:
        file = config_file(self.path, config_path) or Path(self.path, config_path)
        try:
            text = file.read_text(encoding="utf-8-sig")
            config = OmegaConf.load(io.StringIO(text))
        except UnicodeDecodeError:
            raise InterventionError(f"{file} is not UTF-8: save it as UTF-8.") from None
        except yaml.MarkedYAMLError as error:  # its own message may quote a line that has a credential
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InterventionError(f"{file}{line} is not valid YAML: {error.problem}.") from None
        header = re.search(r"^(?:--- +)?[ \t]*#+\s*@package[ \t]+(\S+)", text, re.MULTILINE)
        usual = "_global_" if config_path.startswith("experiment/") else None
        return ConfigResult(self.provider, self.full_path(), config, {"package": header[1] if header else usual})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return config_file(self.path, config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [entry for entry in Path(self.path, config_path).iterdir() if not entry.name.startswith(".")]
        groups = {entry.name for entry in entries if entry.is_dir() and results_filter != ObjectType.CONFIG}
        configs = {entry.stem for entry in entries if entry.suffix in SUFFIXES and results_filter != ObjectType.GROUP}
        return sorted(groups | configs)
