"""Choosing, blanking and grouping what failed jobs say."""

import base64
import random

import pytest

from gridmanager.core import causes
from gridmanager.core.redaction import BLANK, CONTEXT, end_of, redacted

JWT = "eyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJwaWxvdCIsImV4cCI6MTd9.q0Zk3Xw9LmN2vB7cTy5RaE8uHs1JdPf4"

SECRETS = {
    "a token": (f"sending {JWT} now", JWT),
    "a token that a hold reason has cut": ("refused eyJhbGciOiJ...", "eyJhbGciOiJ"),
    "a token in colour": (f"{JWT[:30]}\x1b[0m{JWT[30:]}", JWT[30:45]),
    "a header": ("> Authorization: Bearer opaque", "opaque"),
    "basic authentication": ("authorization: Basic dTpw", "dTpw"),
    "a password in a URL": ("GET https://ann:hunter@example.org/x failed", "hunter"),
    "a password": ("password: hunter", "hunter"),
    "a password in quotes": ('{"db_password": "two words"}', "words"),
    "a variable": ("+ export MY_API_KEY=abcdef", "abcdef"),
    "an option": ("curl --token abcdef failed", "abcdef"),
    "a query": ("https://s3.example.org/b?X-Amz-Signature=abcdef&x=1", "abcdef"),
    "a label with no sign": ("bad token s3cr3tvalue here", "s3cr3tvalue"),
    "hexadecimal": ("claim 5f2b9c0e7a1d43c8b6e09f12", "5f2b9c0e7a1d"),
    "a known prefix": ("using AKIAIOSFODNNEXAMPLE", "IOSFODNN"),
    "a key": ("-----BEGIN PRIVATE KEY-----\nshort\n-----END PRIVATE KEY-----\nbye", "short"),
    "a key with no end": ("-----BEGIN RSA PRIVATE KEY-----\nshort", "short"),
    "a wrapped token": (f"{JWT[:76]}\n{JWT[76:]}\n", JWT[76:]),
}
HARMLESS = [
    "/cvmfs/atlas.cern.ch/repo/sw/software/x86_64-centos7-gcc11-opt/setup.sh: No such file or directory",
    "java.lang.ArrayIndexOutOfBoundsException in ConcurrentLinkedDequeIterator",
    "could not read the token: Permission denied",
    "BEARER_TOKEN_FILE=/srv/pilot/token is not readable",
    "/var/lib/condor/execute/dir_123456/glide_aB3xYz/main/condor_startup.sh failed",
    "the bearer token has expired",
    "SINGULARITY_BIND_PATH_OVERRIDE is unset",
]


@pytest.mark.parametrize("text, secret", SECRETS.values(), ids=SECRETS)
def test_a_secret_is_blanked(text, secret):
    assert (secret in redacted(text), BLANK in redacted(text)) == (False, True)


@pytest.mark.parametrize("text", HARMLESS)
def test_paths_and_long_names_stay(text):
    assert redacted(text) == text


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, lambda key: key.hex().encode()])
def test_random_keys_are_blanked(encode):
    rng = random.Random(1)
    keys = [encode(rng.randbytes(32)).decode() for _ in range(2000)]
    assert [key for key in keys if key[10:30] in redacted(f"got {key} back")] == []


@pytest.mark.parametrize("separator", [" ", "\n"])
@pytest.mark.parametrize("secret", [JWT, "password: hunter", "Authorization: Bearer hunter"])
def test_no_part_of_a_secret_is_left_wherever_the_cap_cuts_it(secret, separator):
    for size in (200, 200 + CONTEXT):
        for cut in range(len(secret)):
            # What follows shrinks as it is blanked, so that what was read only as context is kept too.
            rest = separator + "a1" * ((size - len(secret) + cut - 12) // 2) + " a b c last"
            shown = end_of(("x " * 5000 + secret + rest).encode(), 200)
            assert (cut, secret[-4:] in shown, shown.endswith("last")) == (cut, False, True)


def test_a_file_that_is_one_endless_word_is_not_taken_for_an_empty_one():
    assert end_of(b"a" * 100_000, 200) == BLANK


LAST_LINES = {
    "none, if all is blanked": (f"{BLANK}\n", ""),
    "the last": ("warning: failed to set locale\nno scratch space\n\n", "no scratch space"),
    "before a trace": ("no scratch space\n+ exit 1\n", "no scratch space"),
    "before a farewell": ("no scratch space\n12:00:01 Exiting with code 1\nCleaning up...\n", "no scratch space"),
    "before a banner": ("no scratch space\n=== Glidein ending (1) after 3 ===\n", "no scratch space"),
    "a banner that is the error": ("starting\n*** ERROR: no space ***\n", "*** ERROR: no space ***"),
    "before a stack": ("java.io.IOException: full\n\tat a.B.c(B.java:1)\n", "java.io.IOException: full"),
    "before binary": ("no scratch space\n\0\1\2\3\\xff\\xfe", "no scratch space"),
    "after a progress bar": ("10%\r20%\rtimed out", "timed out"),
    "nothing better": ("Aborted\n", "Aborted"),
    "nothing": ("\n \n", ""),
    "controls": ("oops \x1b]0;title\x07 here", "oops \\x1b]0;title\\x07 here"),
}


@pytest.mark.parametrize("text, line", LAST_LINES.values(), ids=LAST_LINES)
def test_the_line_that_gives_the_cause(text, line):
    assert causes.in_stderr(text).line == line


ALIKE = {
    "ERROR: /cvmfs/oasis.opensciencegrid.org is not mounted on <host>": [
        "2026-03-01T10:00:01Z ERROR: /cvmfs/oasis.opensciencegrid.org is not mounted on wn017.example.org",
        "Mon Mar  2 11:12:13 CET 2026 ERROR: /cvmfs/oasis.opensciencegrid.org is not mounted on alpha.example.org",
        "[03/01/26 10:00:01] ERROR: /cvmfs/oasis.opensciencegrid.org is not mounted on 10.0.0.7",
    ],
    "job # on wn#: can't write /scratch/dir_#/glide_#/x (errno 28)": [
        "job 12.3 on wn1: can't write /scratch/dir_991/glide_aBcdEf/x (errno 28)",
        "job 7.0 on wn22: can't write /scratch/dir_12/glide_qqqqqq/x (errno 28)",
    ],
    "Error from <host>: python3 needs libssl.so.3": [
        "Error from slot1_2@alpha: python3 needs libssl.so.3",
        "Error from slot7@b.example.org: python3 needs libssl.so.3",
    ],
}


@pytest.mark.parametrize("cause", ALIKE)
def test_like_lines_have_one_cause(cause):
    assert {causes.in_general(line) for line in ALIKE[cause]} == {cause}


def test_the_attempts_own_node_is_a_host_whatever_its_name():
    assert causes.in_general("alpha: no alphabet", "alpha.example.org") == "<host>: no alphabet"


@pytest.mark.parametrize(
    "text, node",
    [("Running on host wn7.example.org.\nno", "wn7.example.org"), ("HOSTNAME=c12", "c12"), ("running on empty", None)],
)
def test_a_job_may_name_its_node(text, node):
    assert causes.in_stderr(text).node == node


NODES = {
    "one of many": ({"a": 20, "b": 2, "c": 1}, ["a"]),
    "two of many": ({"a": 20, "b": 15, "c": 1, "d": 1}, ["a", "b"]),
    "the only one": ({"a": 5}, ["a"]),
    "too few to say": ({"a": 2}, []),
    "spread evenly": ({"a": 9, "b": 8, "c": 7, "d": 7}, []),
    "a small site": ({"a": 9, "b": 8}, []),
}


@pytest.mark.parametrize("counts, named", NODES.values(), ids=NODES)
def test_nodes_that_stand_out(counts, named):
    assert [node for node, _ in causes.standing_out(counts)] == named
