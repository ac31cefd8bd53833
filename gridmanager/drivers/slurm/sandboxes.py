"""A job's folder at a cluster behind ssh. Files go both ways as tar streams, for a whole batch at once."""

import io
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from shlex import quote

from gridmanager.bindings import credentials
from gridmanager.core.failures import clipped
from gridmanager.drivers import files, transfers
from gridmanager.drivers.slurm.process import CHUNK
from gridmanager.drivers.slurm.shell import Shell, quoted
from gridmanager.drivers.transfers import File

# It reads its share of the input whatever goes wrong, as the next job's follows.
_UNPACK = """gm_unpack() {
    head -c "$2" | {
        (umask 077; mkdir -p -- "$1") && cd -- "$1" && tar -xmf - --no-same-owner; echo $? >"$gm/last.status"
        cat >/dev/null
    } >"$gm/last.out" 2>"$gm/last.err"
    gm_show last
}"""
# The names that are missing, the stream, and how tar ended. Links are followed there, so none is made here.
_PACK = """gm_pack() (
    there=()
    if cd -- "$1"; then shift; else set --; false; fi 2>"$gm/last.err"; status=$?
    for each; do if [ -e "./$each" ]; then there+=("./$each"); else printf '%s\\0' "$each"; fi; done; gm_part
    if [ -n "$there" ]; then
        TAR_OPTIONS= tar -chf - --hard-dereference --no-unquote "${there[@]}" 2>"$gm/last.err"; status=$?
    fi </dev/null
    gm_part; echo $status >"$gm/last.status"; : >"$gm/last.out"; gm_show last
)"""
_END = bytes(2 * tarfile.BLOCKSIZE)


class Upload:
    """One job's files. Their sizes go first, so a file that changes meanwhile is padded or cut, and is `trouble`."""

    def __init__(self, folder: str, wanted: Iterable[File]) -> None:
        self.folder = folder
        self.trouble: str | None = None
        self._entries = [(file, *self._header(file)) for file in wanted]
        self.size = sum(len(header) + size + -size % tarfile.BLOCKSIZE for _, header, size in self._entries) + len(_END)

    def _header(self, file: File) -> tuple[bytes, int]:
        info = tarfile.TarInfo(f"./{file.name}")
        try:
            status = os.stat(file.place)
            info.size, info.mode = status.st_size, status.st_mode & 0o755 | 0o600 | stat.S_IXUSR * file.executable
        except OSError as error:
            self.trouble = clipped(f"can't read {file.place}: {error.strerror}")
        return info.tobuf(tarfile.GNU_FORMAT), info.size

    def __iter__(self) -> Iterator[bytes]:
        for file, header, size in self._entries:
            yield header
            left = size
            try:
                with open(files.open_to_read(file.place), "rb", buffering=0) as source:
                    while left and (chunk := source.read(min(left, CHUNK))):
                        left -= len(chunk)
                        yield chunk
                    if left or source.read(1):
                        self.trouble = clipped(f"{file.place} changed while it was sent")
            except OSError as error:
                self.trouble = clipped(f"can't read {file.place}: {error.strerror}")
            yield from (bytes(min(left - start, CHUNK)) for start in range(0, left, CHUNK))
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield _END


def upload(shell: Shell, uploads: Mapping[str, Upload], then: str = "") -> dict[str, str | None]:
    """Returns each one's trouble. The script `then` must print nothing."""
    calls = (f"gm_unpack {quote(each.folder)} {each.size}" for each in uploads.values())
    shell.send("\n".join([_UNPACK, *calls, then, "gm_part"]), (chunk for each in uploads.values() for chunk in each))
    results = {job: shell.ran() for job in uploads}
    shell.part()
    return {job: uploads[job].trouble or (ran.complaint if ran.status else None) for job, ran in results.items()}


def replace(shell: Shell, folder: str, proxy: File) -> str | None:
    """Puts a renewed proxy in place in one step, in a folder that is a word of the shell. Returns the trouble."""
    try:
        contents = credentials.read_proxy(proxy.place) + b"\n"
    except ValueError as error:
        return str(error)
    name, draft = quote(f"./{proxy.name}"), quote(f"./.{proxy.name}.new")
    put = f'umask 077; cd {folder} && cp "$gm/proxy" {draft} && mv -f {draft} {name}'
    shell.send(f'head -c {len(contents)} >"$gm/proxy"; gm_put() ( {put} ); gm_run gm_put', [contents])
    return ran.complaint if (ran := shell.ran()).status else None


def ask_for(shell: Shell, wanted: Iterable[tuple[str, Iterable[str]]]) -> None:
    """Takes each folder, as a word of the shell, and the names in it. A `Download` must follow for each."""
    shell.send("\n".join([_PACK, *(f"gm_pack {folder} {quoted(names)}" for folder, names in wanted)]))


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def read(self, size: int = -1) -> bytes:
        self._left = self._left or next(self._chunks, b"")
        data, self._left = self._left[:size], self._left[size:]
        return data


class Download:
    """Takes one job's files into its staging folder: only files and folders, and only below the names that it gave.

    `staged` is the path for each of those names.
    """

    def __init__(self, shell: Shell, staged: Mapping[str, str]) -> None:
        self._staged, self.refused = staged, list[str]()
        self.trouble: str | None = None
        self.lacking = [name for name in shell.part().split("\0") if name in staged]
        chunks, self._arrived = shell.stream(), set[str]()
        try:
            if len(self.lacking) < len(staged):
                self._extract(chunks)
        except OSError as error:
            self.trouble = clipped(f"can't write its output: {error.strerror}")
        except (tarfile.TarError, ValueError, RecursionError):
            self.trouble = "its output did not arrive whole"
        for _ in chunks:
            pass
        ran = shell.ran()
        self.has_folder = bool(self.lacking or self._arrived or not ran.status)
        if ran.status:
            self.trouble = ran.complaint
        elif not self.trouble and staged.keys() - self._arrived - set(self.lacking):
            self.trouble = "its output did not arrive whole"

    def _extract(self, chunks: Iterator[bytes]) -> None:
        with tarfile.open(fileobj=_Stream(chunks), mode="r|", bufsize=CHUNK) as archive:
            for member in archive:
                steps = member.name.removeprefix("./").split("/")
                names = [name for count in range(len(steps)) if (name := "/".join(steps[: count + 1])) in self._staged]
                if not (names and all(map(transfers.is_plain, steps)) and (member.isreg() or member.isdir())):
                    self.refused.append(clipped(f"{member.name!r}, which is no file or folder that the job asked for"))
                    continue
                # Of a folder and a file in it that are both named, the file comes twice.
                name = next((each for each in reversed(names) if each not in self._arrived), names[0])
                self._arrived.add(name)
                self._write(archive, member, os.path.join(self._staged[name], *steps[name.count("/") + 1 :]))

    def _write(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        os.makedirs(path if member.isdir() else os.path.dirname(path), exist_ok=True)
        if source := archive.extractfile(member):
            with open(path, "wb") as target:
                target.writelines(iter(lambda: source.read(CHUNK), b""))
            os.chmod(path, member.mode & 0o755 | 0o600)
