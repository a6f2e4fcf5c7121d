"""Whether a node can restore saved memory. The scheduler places by this rule, and the nodelet enforces it."""

from itertools import zip_longest
from typing import NamedTuple

from aenv_core.v1.sandbox_pb2 import RuntimeInfo

# What each word of `RuntimeInfo.cpu_features` is: CPUID's leaf, subleaf and register, or an MSR.
# Manifests store the words in this order, so a new one goes at the end.
FEATURE_WORDS = (
    *("1.0.ecx", "1.0.edx", "6.0.eax", "7.0.ebx", "7.0.ecx", "7.0.edx", "7.1.eax", "7.1.ebx", "7.1.ecx"),
    *("7.1.edx", "7.2.edx", "d.1.eax", "19.0.ebx", "1e.1.eax", "24.0.ebx", "40000001.0.eax"),
    *("80000001.0.ecx", "80000001.0.edx", "80000007.0.edx", "80000008.0.ebx", "80000021.0.eax"),
    *("80000021.0.ecx", "msr.10a"),
)


class Runtime(NamedTuple):
    """A hashable `RuntimeInfo`."""

    name: str
    version: str
    cpu: str
    cpu_traits: tuple[str, ...] = ()
    cpu_features: tuple[int, ...] = ()
    other_versions: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {' or '.join((self.version, *self.other_versions))} on {self.cpu}"

    def restores(self, saved: "Runtime") -> bool:
        if saved.name != self.name or saved.version not in (self.version, *self.other_versions):
            return False
        return not self._lacks(saved) if saved.cpu_traits else saved.cpu == self.cpu

    def versus(self, saved: "Runtime") -> str:
        """Describes a node that cannot restore `saved`, with the first things that its CPU lacks."""
        lacking = self._lacks(saved) if saved.name == self.name else []
        return f"{self} (which lacks {', '.join(lacking[:3])})" if lacking else str(self)

    def _lacks(self, saved: "Runtime") -> list[str]:
        lacking = [trait for trait in saved.cpu_traits if trait not in self.cpu_traits]
        words = zip_longest(saved.cpu_features, self.cpu_features, fillvalue=0)
        for index, (seen, offered) in enumerate(words):
            if missing := seen & ~offered:
                word = FEATURE_WORDS[index] if index < len(FEATURE_WORDS) else f"word {index}"
                lacking.append(f"the features {missing:#x} of {word}")
        return lacking


def runtime_of(info: RuntimeInfo) -> Runtime:
    lists = tuple(info.cpu_traits), tuple(info.cpu_features), tuple(info.other_versions)
    return Runtime(info.name, info.version, info.cpu, *lists)
