"""Gives the light install the full one's metadata, so that the dependencies are listed once."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class LightMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        full = tomllib.loads(Path(self.root, "../../pyproject.toml").read_text())["project"]
        metadata.update({key: full[key] for key in metadata["dynamic"] if key in full})
        metadata["dependencies"] = [
            line for line in full["dependencies"] if Requirement(line).name not in self.config["leave-out"]
        ]
