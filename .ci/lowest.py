"""Prints the oldest version that pyproject.toml allows of each package that users install, as pip's requirements.

torch is left out, since its oldest release comes only as a CUDA build of several gigabytes.
"""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
triton = [line for line in extras["test"] if line.startswith("triton")]
for requirement in map(Requirement, [*project["dependencies"], *extras["opencl"], extras["cuda12"][0], *triton]):
    (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
    if requirement.name != "torch":
        print(f"{requirement.name}=={bound}")
