"""Unpacks Debian's build of A-REX, the server of an ARC CE, into the cache folder."""

import shutil
import zlib
from functools import cache
from pathlib import Path

from gridmanager_sandbox.host import make_folder, write_program
from gridmanager_sandbox.install import STABLE, SandboxError, unpacked

PACKAGE = "nordugrid-arc-arex"
COMPANIONS = ("nordugrid-arc-hed", "nordugrid-arc-plugins-needed")
PROGRAMS = ["sbin/arched", "lib/arc/arc-*", "lib/arc/gm-*", "lib/arc/DataStagingDelivery"]

# A run of the information provider costs a second of CPU. One that is quick to repeat waits until it has news.
AWAIT_NEWS = """
BEGIN {{ if (my $control = $ENV{{SANDBOX_CONTROL}}) {{
    my $news = sub {{ join ",", map {{ (Time::HiRes::stat $_)[9] }} glob "$control/*/*.status" }};
    my $last = do {{ local @ARGV = "$control/news"; -e $ARGV[0] ? <> // "" : "none" }};
    for (1 .. 100) {{ last if $news->() ne $last; select undef, undef, undef, 0.2 }}
    open my $file, ">", "$control/news" or die; print $file $news->(); close $file;
}} }}
"""
# The scan starts a dozen processes to learn that a job still runs. This learns it with none.
STILL_RUNS = """
        rest=${{job#???}}; end=${{rest#???}}
        grami_file=$control_dir/jobs/${{job%"$rest"}}/${{rest%"$end"}}/${{end%???}}/${{end#???}}/grami
        [ -f "$grami_file" ] && . "$grami_file" && [ -d "/proc/${{joboption_jobid:-none}}" ] && continue
"""
# Its scripts ask these two programs the same questions over and over. A quick site remembers the answers.
REMEMBERS = """[ -n "$SANDBOX_CONTROL" ] || exec {program} "$@"
answer=$SANDBOX_CONTROL/../tmp/answer.$(id -u).$(echo "$0 $*" | cksum | tr ' ' .)
[ -e "$answer" ] || {{ {program} "$@" > "$answer.$$" && mv "$answer.$$" "$answer"; }} || exec {program} "$@"
exec cat "$answer"
"""
HELPERS = "lib/arc/sandbox"  # First in the daemons' PATH.
# A script, a text in it, and what takes its place.
EDITS = (
    ("lib/python3/dist-packages/arc/paths_dist.py", "'/usr", "'{usr}"),
    # The host's Perl runs the information provider, with the modules that every Perl has. XML::Simple is never called.
    ("share/arc/ConfigCentral.pm", "use JSON::XS;", "use JSON::PP;"),
    ("share/arc/ConfigCentral.pm", "use XML::Simple;", ""),
    ("share/arc/CEinfo.pl", "package CEInfo;\n", f"package CEInfo;\nuse Time::HiRes;{AWAIT_NEWS}"),
    # The fork back end's pauses are not settings. A-REX adds 10 s between scans, so the script has to loop by itself.
    ("share/arc/submit-fork-job", "sleep 1\n", "sleep 0.1\n"),
    ("share/arc/cancel-fork-job", "sleep 5\n", "sleep 0.5\n"),
    ("share/arc/scan-fork-job", "\nfor control_dir in ", "\nwhile true; do\nfor control_dir in "),
    ("share/arc/scan-fork-job", "unset joboption_directory\n", f"unset joboption_directory{STILL_RUNS}"),
    ("share/arc/scan-fork-job", "sleep 10\n", "sleep 1\ndone\n"),
)


@cache
def find(suite: str = STABLE) -> Path:
    """The `usr` folder, which is ARC_LOCATION. An installed A-REX is never used, as its scripts can't be edited."""
    return unpacked(
        f"arc-{suite}-{zlib.crc32(repr((EDITS, REMEMBERS)).encode()):08x}",
        suite,
        PACKAGE,
        PROGRAMS,
        "An ARC CE needs a Debian host.",
        COMPANIONS,
        _edit,
    )


def _edit(usr: Path) -> None:
    for name, old, new in EDITS:
        text = (usr / name).read_text()
        if old not in text:
            raise SandboxError(f"its {name} no longer holds {old!r}.")
        (usr / name).write_text(text.replace(old, new.format(usr=usr)))
    parser = usr / "lib/arc/arcconfig-parser"
    write_program(parser, REMEMBERS.format(program=parser.rename(parser.with_suffix(".py"))))
    if openssl := shutil.which("openssl", path="/usr/bin:/bin"):
        write_program(make_folder(usr / HELPERS) / "openssl", REMEMBERS.format(program=openssl))
