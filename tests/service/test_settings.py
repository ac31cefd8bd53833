import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gridmanager.bindings.syntax import expression_error
from gridmanager.core.durations import parse_duration
from gridmanager.drivers import parse_resource, stock_settings
from gridmanager.settings import loader
from gridmanager.settings.loader import SettingsError, load, locate
from gridmanager.settings.schema import Hook, Local, Log, Poll, Quality, Settings, keep_fixed, needs_restart

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "config/gridmanager.yaml"
SYSTEM = Path("/var/lib/gridmanager")
SECTIONS = {
    field.name: field.type for field in msgspec.structs.fields(Settings) if hasattr(field.type, "__struct_fields__")
}
KEYS = [(section, key) for section, schema in SECTIONS.items() for key in schema.__struct_fields__]
NOT_PLAIN_NUMBERS = ("schedd", "constraint", "bad_share", "flaky_share", "throttle", "max_size")


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("010", 10),
        ("1.5", 1.5),
        ("500ms", 0.5),
        ("30S", 30),
        ("1h30m", 5400),
        (" 1 hour 5 min ", 3900),
        ("7d", 604800),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "nan", "inf", "1e999", "11000d", "5x", "1h30", "5s5s", "1:30", "6M", "1,5s", "s"]
)
def test_bad_durations(text):
    with pytest.raises(ValueError, match=r"duration|months"):
        parse_duration(text)


def test_example_and_no_file_give_the_defaults():
    assert load(EXAMPLE) == load(None) == Settings()


def test_the_values_that_the_example_leaves_to_htcondor_are_the_defaults_too(read):
    assert read(re.sub(r"(?m)^  # (\w+: )", r"  \1", EXAMPLE.read_text())) == Settings(restated=stock_settings.OURS)


def test_example_and_manual_cover_every_setting():
    example, manual = EXAMPLE.read_text(), (ROOT / "docs/settings.md").read_text()
    for section, key in KEYS:
        assert re.search(rf"^{section}:.*\n(  .*\n)*  (# )?{key}:", example, re.MULTILINE), (section, key)
        assert f"`{section}.{key}`" in manual


def test_commented_entries_of_the_example_load(read):
    settings = read(EXAMPLE.read_text().replace("\n#  ", "\n  "))
    assert settings.for_site(parse_resource("condor ce1.example.org cm")).submit.max_jobs == 2000
    assert settings.hooks == (
        Hook(("resource_down", "job_missing"), ("/usr/local/bin/page-someone", "--team", "grid")),
    )


@pytest.mark.parametrize(
    ("section", "key"),
    [pair for pair in KEYS if pair[0] not in ("log", "metrics") and pair[1] not in NOT_PLAIN_NUMBERS],
)
@pytest.mark.parametrize("number", [1, 999_999])
def test_any_number_can_be_changed_alone(read, section, key, number):
    assert read(f"{section}: {{{key}: {number}}}") == Settings(**{section: SECTIONS[section](**{key: number})})


PLAIN = "poll:\n  interval: 5m\nlog:\n  level: debug\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace(": ", ":\t"),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace("debug", "DEBUG"),
        f"---\n{PLAIN}---\n",
        PLAIN + "ping:\nhooks:\nresources:\nlocal:\n  # nothing\n",
        '{"poll": {"interval": 300}, "log": {"level": "debug"}}',
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == Settings(poll=Poll(interval=300), log=Log(level="debug"))


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
def test_the_encodings_that_editors_save(read, encoding, mark):
    assert read(f"{mark}log:\r\n  file: /caf\xe9\r\n".encode(encoding)) == Settings(log=Log(file=Path("/caf\xe9")))


@pytest.mark.parametrize("content", ["", "\ufeff", "# nothing\n", "---\n", "{}"])
def test_empty_files(read, content):
    assert read(content) == Settings()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD_FILES = [
    ("grid_types: []", "1: grid_types: this is empty; list any of condor, arc"),
    ("grid_types: [condor, batch]", "1: grid_types[1]: "),
    ("poll:\n  intervall: 5", "2: poll.intervall: unknown setting; did you mean interval?"),
    ("poll:\ntimeout: 5", "2: timeout: unknown setting; timeout belongs indented under poll"),
    ("poll:\n  log: {}", "2: poll.log: unknown setting; log belongs at the top level"),
    ("poll.interval: 5", "1: poll.interval: unknown setting; write 'interval:' indented under 'poll:'"),
    ("poll:\nlog:\npoll:", "3: poll: this key is repeated; merge it with the one on line 1"),
    ("mode: manag", "1: mode: 'manag' is not known; did you mean manage?"),
    ("mode:", "1: mode: this needs a value"),
    ("mode: [manage]", "1: mode: expected one value, not a list"),
    ("poll: 5", "1: poll: expected a section, not '5'"),
    ("- a", "1: expected a section, not a list"),
    ("[a]: b", "1: expected a key, not a list"),
    ("poll:\n  timeout: 0", "2: poll.timeout: '0' is too short"),
    ("poll:\n  timeout: -5s", "2: poll.timeout: a duration can't be negative"),
    ("poll:\n  timeout: .nan", "2: poll.timeout: '.nan' is not a duration"),
    ("poll:\n  timeout: true", "2: poll.timeout: 'true' is not a duration"),
    ("poll:\n  timeout: 1e30", "2: poll.timeout: '1e30' is too long"),
    ("log:\n  file: none", "2: log.file: 'none' is not a value here; to leave this unset, write null"),
    ("submit:\n  max_jobs: 10.000", "2: submit.max_jobs: '10.000' won't do"),
    ("limits:\n  jobs: 0", "2: limits.jobs: '0' won't do"),
    ("quality:\n  bad_share: 80", "2: quality.bad_share: '80' is not a share"),
    ("quality:\n  bad_share: 0", "2: quality.bad_share: '0' is not a share"),
    ("quality:\n  throttle: ture", "2: quality.throttle: 'ture' is not known; did you mean true?"),
    ("history:\n  max_size: 4", "2: history.max_size: '4' is too small"),
    ("history:\n  max_size: lots", "2: history.max_size: 'lots' is not a size"),
    ("group_by: A + B", "1: group_by: 'A + B' is not the name of an attribute"),
    ("downtimes:\n- {match: a, duration: 1h}", "2: downtimes[0].cron: this is missing"),
    ("downtimes:\n- {match: a, cron: 0 8 * *}", "2: downtimes[0].cron: '0 8 * *' has 4 fields, not 5"),
    ("downtimes:\n- {match: a, cron: 0 25 * * *}", "2: downtimes[0].cron: '0 25 * * *' is not a schedule"),
    ("downtimes:\n- {match: a, cron: 0 8 * * 8}", "2: downtimes[0].cron: '0 8 * * 8' is not a schedule ('8' is not"),
    ("downtimes:\n- {match: a, cron: 0 8 30 feb *}", "2: downtimes[0].cron: '0 8 30 feb *' never comes"),
    ('state_dir: ""', "1: state_dir: '' is empty"),
    ("metrics:\n  listen: 9745", "2: metrics.listen: '9745' is not HOST:PORT"),
    ("metrics:\n  listen: ::1:9745", "2: metrics.listen: '::1:9745' is not HOST:PORT"),
    ("metrics:\n  listen: localhost:70000", "2: metrics.listen: there is no port 70000"),
    ("metrics:\n  listen: 127.0.0.256:80", "2: metrics.listen: '127.0.0.256' is not an IP address"),
    (
        'local:\n  constraint: Owner = "a"',
        "2: local.constraint: 'Owner = \"a\"' is not a ClassAd expression: it does not parse (to compare",
    ),
    ("local:\n  constraint: ! IsTest", "2: YAML reads a leading '!' as a tag"),
    ("resources:\n- poll: {}", "2: resources[0].match: this is missing"),
    ("resources:\n- match: a\n  poll: {timeout: null}", "3: resources[0].poll.timeout: this needs a value"),
    ("resources:\n- match: *.org", "2: '- match: *.org' is not valid YAML"),
    (
        "hooks:\n- events: [resource_dwn]",
        "2: hooks[0].events[0]: 'resource_dwn' is not known; did you mean resource_down?",
    ),
    ("hooks:\n- {events: [poll], command: []}", "2: hooks[0].command: this is missing or empty"),
    ("hooks:\n- {events: [poll], command: ['']}", "2: hooks[0].command: the program's name is empty"),
    ("hooks:\n- {events: [poll], command: echo a}", "2: hooks[0].command: expected a list, not 'echo a'"),
    ('mode: "manage\nlog:\npoll:\n', "1: 'mode: \"manage' is not valid YAML"),
    ("log:\n---\npoll:", "3: a second YAML document begins"),
    ("log:\n# \x1b[2J", "2: there is a control character"),
    ('"a\\e\\nb": 1', "1: a\\x1b\\nb: unknown setting"),
    (b"log:\n# caf\xe9\n", "2: this is not UTF-8 text"),
    (b"\xef\xbb\xbflog:\n\xe9\n", "2: this is not UTF-8 text"),
    ("\ufefflog:\n# cut".encode("utf-16-be")[:-1], "2: this is not UTF-16-BE text"),
    ("log:\n# \xe9\xe9\xe9\xe9\n\x1b".encode("utf-16"), "3: there is a control character"),
    ("log:\n".encode("utf-16-le"), "1: there is a control character, '\\x00'; save the file as plain UTF-8"),
    ("log:\n".encode("utf-32"), "1: there is a control character, '\\x00'; save the file as plain UTF-8"),
    ("poll: &a {<<: *a}", "1: this alias refers to itself"),
    (BOMB, "15: with aliases written out, the file has over 100,000 values"),
    ("[" * 30 + "]" * 30, "1: this is nested more than 20 deep"),
    ("#" * 1_100_000, "1: the file is larger than 1 MiB"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_bad_files(read, tmp_path, content, message):
    with pytest.raises(SettingsError) as caught:
        read(content)
    assert str(caught.value).startswith(f"{tmp_path}/settings.yaml:{message}")


def test_damaged_files_load_or_get_a_one_line_error(read):
    text = re.sub(r" *# .*", "", EXAMPLE.read_text().replace("\n#  ", "\n  "))

    @hypothesis_settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(text)), st.integers(0, 9), st.text("[]{}:-&*!|>'\"\\%?<#, \t\na0", max_size=4))
    def check(start, length, junk):
        try:
            assert isinstance(read(text[:start] + junk + text[start + length :]), Settings)
        except SettingsError as error:
            assert re.fullmatch(r".*settings\.yaml:\d+: .+", str(error))

    check()


@pytest.mark.parametrize("opener", ["[", "{a: ", "- "])
def test_nesting_that_would_exhaust_the_stack(read, opener):
    # Newer releases of libyaml have a limit of their own, which may be met first.
    with pytest.raises(SettingsError, match=r"nested more than|nesting depth"):
        read(opener * 200_000)


def test_unreadable_files(tmp_path):
    with pytest.raises(SettingsError, match="No such file"):
        load(tmp_path / "absent")
    with pytest.raises(SettingsError, match="Is a directory"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("written", "constraint"),
    [
        ("true", "true"),
        ("Yes", "true"),
        ("false", "false"),
        ('|\n    Owner == "a  //;)" // why\n    && /* also */ X > 1', 'Owner == "a  //;)" && X > 1'),
        ("'[a = 1; b = 2].a == 1'", "[a = 1; b = 2].a == 1"),
    ],
)
def test_constraints_come_out_on_one_line(read, written, constraint):
    assert read(f"local:\n  constraint: {written}\n").local.constraint == constraint


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a; b = 1",
        "true] junk",
        "a) || (b",
        "a b",
        "a &&",
        "a // b",
        "a /* b",
        '"a',
        "(a",
        "a\n&& b",
        "a\0b",
        "(" * 99 + "a" + ")" * 99,
        "!" * 20_000 + "a",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_unsafe_expressions(text):
    assert expression_error(text)


def test_the_default_constraint_does_not_load_the_bindings():
    script = (
        "import pathlib, sys; from gridmanager.settings.loader import load;"
        "load(pathlib.Path(sys.argv[1])); sys.exit('classad2' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, EXAMPLE], cwd=ROOT, check=True, timeout=60)


@pytest.mark.parametrize(
    ("listen", "address"), [("null", None), ("localhost:80", ("localhost", 80)), ("'[::1]:9745'", ("::1", 9745))]
)
def test_metrics_address(read, listen, address):
    assert read(f"metrics:\n  listen: {listen}").metrics.address() == address


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4 * 10**9), ("1.5 gib", 3 << 29), ("200k", 200_000), ("123456", 123456)]
)
def test_sizes(read, text, size):
    assert read(f"history: {{max_size: {text}}}").history.max_size == size


def test_quality_can_be_overridden_for_a_site(read):
    settings = read("quality: {bad_share: 50%, min_jobs: 4}\nresources: [{match: a, quality: {throttle: Yes}}]")
    assert settings.for_site(parse_resource("condor a cm")).quality == Quality(min_jobs=4, bad_share=0.5, throttle=True)
    assert settings.for_site(parse_resource("condor b cm")).quality == Quality(min_jobs=4, bad_share=0.5)


def test_hook_arguments_stay_as_written(read):
    (hook,) = read("hooks: [{events: [POLL], command: [x, 010, no, 1.50, '']}]").hooks
    assert hook == Hook(("poll",), ("x", "010", "no", "1.50", ""), 30)


OVERRIDES = """
poll: {interval: 10, timeout: 7}
resources:
  - match: CE*.example.org
    poll: &slow {interval: 60, probe_interval: null}
  - match: "condor  *  cm:9618"
    poll: {<<: *slow, interval: 2}
  - match: "condor a [::1]"
    poll: {interval: 3}
"""


@pytest.mark.parametrize(
    ("schedd", "pool", "interval", "probe_interval"),
    [("ce1.Example.org", "cm", 60, None), ("a", "CM", 2, None), ("a", "cm:9619", 10, 5), ("a", "[::1]:9618", 3, 5)],
)
def test_overrides(read, schedd, pool, interval, probe_interval):
    assert read(OVERRIDES).for_site(parse_resource(f"condor {schedd} {pool}")).poll == Poll(
        interval, probe_interval, timeout=7
    )


@pytest.mark.parametrize(
    ("glob", "matched"),
    [("ce*", True), ("arc CE1.org", True), ("arc https://ce1.org:443/arex", True), ("ce1.org:8443", False)],
)
def test_overrides_for_an_arc_ce(read, glob, matched):
    settings = read(f"resources: [{{match: '{glob}', poll: {{interval: 7}}}}]")
    assert (settings.for_site(parse_resource("arc ce1.org:443")).poll.interval == 7) is matched


@pytest.mark.parametrize("written", ["[arc, condor]", "[Condor, ARC, arc]"])
def test_grid_types_come_out_in_one_order_and_need_a_restart(read, written):
    settings = read(f"grid_types: {written}")
    assert settings.grid_types == ("condor", "arc")
    assert needs_restart(Settings(), settings) == ["grid_types"]


def test_a_reload_keeps_what_needs_a_restart(read):
    new = read(
        "{mode: Manage, state_dir: /a, local: {schedd: s, constraint: X, interval: 1}, metrics: {listen: 'h:1'}}"
    )
    assert needs_restart(Settings(), new) == ["mode", "state_dir", "local.schedd", "local.constraint", "metrics.listen"]
    assert keep_fixed(Settings(), new) == Settings(local=Local(interval=1))
    assert needs_restart(Settings(), Settings(local=Local(interval=1))) == []


def test_locate(tmp_path, monkeypatch):
    default = tmp_path / "default.yaml"
    monkeypatch.setattr(loader, "DEFAULT_FILE", default)
    monkeypatch.setenv("GRIDMANAGER_CONFIG", "")
    assert locate(None) is None
    default.touch()
    assert locate(None) == default
    monkeypatch.setenv("GRIDMANAGER_CONFIG", "/absent")
    assert locate(None) == Path("/absent")
    assert locate(Path("given")) == Path("given")


def test_state_folders(read, tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/a:/b")
    assert read("state_dir: state").state_folders() == [tmp_path / "state"]
    assert Settings().state_folders() == [Path("/a"), SYSTEM]
    monkeypatch.delenv("STATE_DIRECTORY")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert Settings().state_folders() == [SYSTEM]
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    assert Settings().state_folders() == [Path("/xdg/gridmanager"), SYSTEM]
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv("HOME", "/home/a")
    assert Settings().state_folder() == Path("/home/a/.local/state/gridmanager")
