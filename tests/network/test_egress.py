"""Compiling policies, and the settings beside them."""

import itertools
import random
import re
from ipaddress import IPv4Address, IPv4Network

import pytest

from aenv_core import egress
from aenv_core.config import load_settings
from aenv_core.errors import InvalidArgument
from aenv_core.v1.sandbox_pb2 import EgressPolicy


def compiled(**fields):
    return egress.compile_policy(EgressPolicy(**fields))


def test_closed_beats_allow_and_allow_beats_deny():
    chance = random.Random(1)

    def blocks():
        bases = (0, 0xCB007100, 0xFFFFFF00)
        return [
            IPv4Network((chance.choice(bases) + chance.randrange(256), length), strict=False)
            for length in chance.choices([0, 1, *range(24, 33), 32, 32], k=chance.randrange(6))
        ]

    for _ in range(500):
        allow, deny, closed, deny_all = blocks(), blocks(), blocks(), chance.random() < 0.3
        policy = EgressPolicy(deny_all=deny_all, allow=map(str, allow), deny=map(str, deny))
        spans = egress.compile_policy(policy, map(egress.span, closed)).open
        assert all(first <= last for first, last in spans)
        assert all(one[1] + 1 < two[0] for one, two in itertools.pairwise(spans))
        edges = {0, *(edge for block in allow + deny + closed for edge in egress.span(block))}
        for number in {(edge + step) % 2**32 for edge in edges for step in (-1, 0, 1)}:
            allowed, denied, shut = (
                any(IPv4Address(number) in b for b in of) for of in (allow, deny, closed)
            )
            assert egress.covers(spans, number) == (not shut and (allowed or not (denied or deny_all)))


@pytest.mark.parametrize(
    ("entry", "matches", "misses"),
    [
        ("example.com", ["example.com"], ["a.example.com", "aexample.com", "example.com.evil.test", ""]),
        ("*.example.com", ["a.example.com", "a.b.example.com"], ["example.com", "aexample.com"]),
        ("\ufeff Example.COM.\r\n", ["example.com"], ["com"]),
        ("*.bücher.example", ["a.xn--bcher-kva.example"], ["xn--bcher-kva.example"]),
        ("*", ["com", "a.b.c"], []),
    ],
)
def test_domains_match(entry, matches, misses):
    assert list(filter(compiled(allow=[entry]).allows_name, matches + misses)) == matches


def test_names_resolve_freely_unless_everything_is_denied():
    assert compiled(deny=["8.8.8.8"]).resolves_any_name
    assert compiled(deny_all=True, allow=["8.8.8.8"]).resolves_any_name
    assert not compiled(deny_all=True, allow=["1.2.3.4", "example.com"]).resolves_any_name
    assert not compiled(deny=["0.0.0.0/1", "128.0.0.0/1"]).resolves_any_name


def test_host_bits_and_denied_ipv6_are_accepted():
    assert compiled(deny=["192.0.2.7/24", "::/0", "2001:db8::1"]) == compiled(deny=["192.0.2.0/24"])


@pytest.mark.parametrize(
    "entry",
    [
        *("", " ", ".", "1.2.3", "1.2.3.256", "1.2.3.4/33", "01.2.3.4", "1.2.3.4:80", "2001:db8::1"),
        *("https://example.com", "example.com/x", "example.com:443", "a..b", "a b", "a\nb", "a\0"),
        *("*example.com", "a.*.com", "*.*.com", "x" * 64 + ".com", "abc." * 70 + "com"),
    ],
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(InvalidArgument, match=re.escape(repr(entry.strip()))):
        egress.validate(EgressPolicy(allow=["example.com", entry]))


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"deny": ["example.com"]}, "only addresses and CIDR blocks can be denied"),
        ({"allow": ["1.1.1.1"] * (egress.MAX_ENTRIES + 1)}, "more than 4096"),
        ({"allow": ["x" * 100_000]}, r"^.{,100}too long"),
    ],
)
def test_limits_are_named(policy, cause):
    with pytest.raises(InvalidArgument, match=cause):
        egress.validate(EgressPolicy(**policy))


def test_any_text_compiles_or_is_refused():
    chance = random.Random(2)
    for _ in range(3000):
        entry = "".join(chance.choices("019a.*/:-% {}\n\0ü。٣", k=chance.randrange(10)))
        try:
            domains = compiled(allow=[entry]).domains
        except InvalidArgument:
            continue
        assert all(re.fullmatch(r"[a-z0-9.*_-]+", domain) for domain in domains)


def test_a_pool_that_cannot_be_routed_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match=r"AENV_NETWORK_POOL .* overlaps 169\.254"):
        load_settings({"AENV_HOME": str(tmp_path), "AENV_NETWORK_POOL": "169.254.8.0/24"})
