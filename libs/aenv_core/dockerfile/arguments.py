"""Build arguments: the caller's, the predefined ones, and what ARG and FROM make of them."""

from collections.abc import Mapping

from aenv_core.dockerfile import syntax, words
from aenv_core.dockerfile.stages import Dockerfile, Stage
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.dockerfile.variables import Scope
from aenv_core.errors import InvalidArgument, Unsupported

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY")
# They speak to BuildKit, and never become variables of a stage.
_FOR_THE_BUILDER = ("BUILDKIT_SBOM_SCAN_CONTEXT", "BUILDKIT_SBOM_SCAN_STAGE")
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}


class Arguments:
    """The caller's build arguments, and the scope before the first FROM. There is one for each build."""

    def __init__(self, file: Dockerfile, target: Stage, given: Mapping[str, str], architecture: str) -> None:
        self._given = dict(given)
        self._architecture = architecture
        values = {name: given.get(name, value) for name, value in _predefined(architecture, target).items()}
        self.scope = Scope(values, target.start.escape, words.Budget())
        for instruction in file.arguments:
            with syntax.at_line(instruction.line):
                self.declare(instruction, self.scope)

    @property
    def proxies(self) -> dict[str, str]:
        """Every RUN gets these in both cases with no ARG, and the cache does not depend on them."""
        found = {}
        for name, value in sorted(self._given.items()):
            if name.upper() in _PROXIES:
                found[name.upper()] = found[name.lower()] = value
        return found

    def declare(self, instruction: Instruction, scope: Scope) -> None:
        """Performs an ARG. The caller's value wins, then its default, then the outer scope's value."""
        for word in words.split(instruction.text, instruction.escape):
            name, equals, default = word.partition("=")
            if name in self._given:
                value = self._given[name]
            elif equals:
                value = scope.expand(default)
            elif name in self.scope.values:
                value = self.scope.values[name]
            else:
                continue
            scope.budget.spend(len(value))
            if scope is self.scope or name not in _FOR_THE_BUILDER:
                scope.set(name, value)

    def base_of(self, stage: Stage) -> str:
        """The image or stage that its FROM names."""
        if platform := self.scope.expand(stage.start.value("platform")).lower():
            named = [_ARCHITECTURES.get(part, part) for part in platform.split("/")[:2]]
            if named not in (["linux"], [self._architecture], ["linux", self._architecture]):
                raise Unsupported(f"--platform is {platform[:60]}, and nodes run linux/{self._architecture}")
        name, _ = words.first_and_rest(stage.start.text)
        if not (base := self.scope.expand(name)):
            raise InvalidArgument("the image's name expands to nothing")
        return base


def _predefined(architecture: str, target: Stage) -> dict[str, str]:
    found = {"TARGETSTAGE": target.name or "default"}
    for side in ("BUILD", "TARGET"):
        found[f"{side}PLATFORM"] = f"linux/{architecture}"
        found[f"{side}OS"] = "linux"
        found[f"{side}ARCH"] = architecture
        found[f"{side}OSVERSION"] = found[f"{side}VARIANT"] = ""
    return found
