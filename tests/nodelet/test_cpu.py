"""Which changes of a host's CPU strand saved memory, and which do not."""

import random
from pathlib import Path

import pytest

from aenv_core.runtimes import FEATURE_WORDS, Runtime, runtime_of
from aenv_nodelet.linux.cpuid import Registers
from aenv_nodelet.runtimes import cpu

INTEL, AMD = (0x756E6547, 0x6C65746E, 0x49656E69), (0x68747541, 0x444D4163, 0x69746E65)
AVX, PKRU, AVX_512 = {2: (256, 576)}, {9: (8, 2688)}, {5: (64, 1088), 6: (512, 1152), 7: (1024, 1664)}
AVX2, RTM, SMAP, GFNI = (7, 0, "ebx", 5), (7, 0, "ebx", 11), (7, 0, "ebx", 20), (7, 0, "ecx", 8)
WAITPKG, MD_CLEAR, ARCH_CAPABILITIES = (7, 0, "ecx", 5), (7, 0, "edx", 10), (7, 0, "edx", 29)
USUAL = {AVX2, RTM, SMAP, WAITPKG, MD_CLEAR, ARCH_CAPABILITIES}


def fake_host(vendor=INTEL, features=USUAL, xsave=AVX | PKRU, address_bits=46, immunities=0b11):
    """What it offers to containers and to microVMs."""
    xcr0 = sum(1 << number for number in (0, 1, *xsave))
    leaves = {
        (0, 0): Registers(13, *vendor),
        (13, 0): Registers(xcr0),
        (0x80000008, 0): Registers(address_bits),
    }
    leaves |= {(13, number): Registers(*place) for number, place in xsave.items()}
    for leaf, subleaf, register, bit in features:
        before = leaves.get((leaf, subleaf), Registers())
        leaves[leaf, subleaf] = before._replace(**{register: getattr(before, register) | 1 << bit})

    def ask(*place):
        return leaves.get(place, Registers())

    return runtime_of(cpu.seen_by_container(ask, xcr0)), runtime_of(cpu.seen_by_microvm(ask, immunities))


@pytest.mark.parametrize(
    ("change", "container", "microvm"),
    [
        ({}, True, True),
        ({"features": USUAL | {GFNI}}, True, True),
        ({"immunities": 0b111}, True, True),
        ({"features": USUAL - {AVX2}}, False, False),
        ({"features": USUAL - {RTM}}, False, False),
        ({"features": USUAL - {SMAP}}, True, False),
        ({"features": USUAL - {MD_CLEAR}}, True, False),
        ({"features": USUAL - {ARCH_CAPABILITIES}}, True, False),
        ({"features": USUAL - {WAITPKG}}, False, True),
        ({"immunities": 0b01}, True, False),
        ({"address_bits": 39}, True, False),
        ({"vendor": AMD}, False, False),
        ({"xsave": AVX}, False, False),
        ({"xsave": AVX | {9: (8, 2432)}}, False, False),
        ({"xsave": AVX | PKRU | AVX_512}, False, True),
    ],
)
def test_a_change_of_cpu_is_refused_where_the_guest_could_trip_over_it(change, container, microvm):
    pairs = zip(fake_host(**change), fake_host(), strict=True)

    assert [node.restores(saved) for node, saved in pairs] == [container, microvm]


def test_a_microvm_on_amd_never_saw_the_capabilities_that_some_kernels_emulate():
    _, saved = fake_host(AMD)
    _, node = fake_host(AMD, USUAL - {ARCH_CAPABILITIES}, immunities=0)

    assert node.restores(saved)


def test_a_node_fits_exactly_when_it_has_every_feature_however_many_words_each_side_knows():
    dice, outcomes = random.Random(1), set()
    for _ in range(2000):
        sides = [tuple(dice.randrange(4) for _ in range(dice.randrange(4))) for _ in "ab"]
        node, saved = (Runtime("r", "1", str(words), ("vendor",), words) for words in sides)
        has, saw = ({(i, b) for i, word in enumerate(words) for b in (1, 2) if word & b} for words in sides)
        assert node.restores(saved) == (has >= saw) == ("lacks" not in node.versus(saved))
        outcomes.add(has >= saw)
    assert outcomes == {True, False}


def test_for_memory_that_names_no_traits_the_hash_of_the_flags_decides():
    described = runtime_of(cpu.of_containers())
    plain = Runtime("", "", described.cpu)

    assert described.restores(plain)
    assert not described.restores(plain._replace(cpu="other"))
    # A nodelet that reports no traits refuses a manifest that has some.
    assert not plain.restores(described)


def test_what_is_read_of_this_cpu_agrees_with_the_kernel():
    cpuinfo, info = Path("/proc/cpuinfo").read_text().split(), cpu.of_containers()
    words = dict(zip(FEATURE_WORDS, info.cpu_features, strict=True))
    flags = {"sse2": ("1.0.edx", 26), "avx2": ("7.0.ebx", 5), "avx512f": ("7.0.ebx", 16)}
    flags |= {"sse4a": ("80000001.0.ecx", 6), "xsavec": ("d.1.eax", 1)}

    assert info.cpu_traits[0] == cpuinfo[cpuinfo.index("vendor_id") + 2]
    assert {flag for flag, (word, bit) in flags.items() if words[word] >> bit & 1} == flags.keys() & cpuinfo
    assert ("xsave2=256@576" in info.cpu_traits) == ("avx" in cpuinfo)
