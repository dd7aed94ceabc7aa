"""The difference between the user's files and their edited forms, as a diff; and writing it to them."""

import contextlib
import difflib
import io
import os
import shutil
import tempfile
import time
from pathlib import Path

from gradwhy.editing.files import File, span
from gradwhy.editing.project import Project
from gradwhy.errors import InputError
from gradwhy.text import masking


def root(project: Project) -> Path:
    """The folder in which the diff applies: the working folder, unless a file lies outside it."""
    return Path(os.path.commonpath([Path.cwd().resolve(), *(Path(path).parent for path in project.sources)]))


def diff(project: Project, masked: bool = False) -> bytes:
    """`masked` is for a report, which is in UTF-8 and holds no secret."""
    parts = []
    for path in sorted(project.sources):
        name = os.fsencode(Path(path).relative_to(root(project)).as_posix())
        files = project.originals[path], project.edited[path]
        old, new = (io.BytesIO(_masked(file) if masked else file.stored).readlines() for file in files)
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, _quoted(b"a/" + name), _quoted(b"b/" + name)):
            parts.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(parts)


def _masked(file: File) -> bytes:
    named = ((start + 1, end - 1) for start, end in map(span, masking.named_literals(file.tree)))
    starts = zip(file.starts, file.lines, strict=False)
    shaped = ((first + start, first + end) for first, line in starts for start, end in masking.in_text(line))
    return masking.covered(file.text, [*named, *shaped]).encode()


def _quoted(name: bytes) -> bytes:
    """As git does."""
    unusual = {byte for byte in name if byte < 32 or byte in b'"\\\x7f'}
    if unusual:
        return b'"%s"' % b"".join(b"\\%03o" % byte if byte in unusual else bytes([byte]) for byte in name)
    return name + b"\t" * (b" " in name)


def check_unchanged(project: Project, since: float) -> None:
    for path in project.sources:
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == project.originals[path].stored:
                if not since < os.path.getmtime(path) <= time.time():
                    continue
        raise InputError(f"{path} has changed since it was diagnosed, so nothing was written; run the command again")


def write(project: Project, since: float) -> None:
    """No file is touched until a new one stands ready beside each."""
    ready: dict[str, str] = {}
    try:
        for path, data in project.sources.items():
            if not os.access(path, os.W_OK):
                raise InputError(f"{path} is read-only, so nothing was written")
            handle, ready[path] = tempfile.mkstemp(prefix=".gradwhy-", dir=os.path.dirname(path))
            with open(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            with contextlib.suppress(AttributeError, PermissionError):  # only root may give a file away
                os.chown(ready[path], os.stat(path).st_uid, os.stat(path).st_gid)
            shutil.copystat(path, ready[path])
            os.utime(ready[path])  # or Python might go on using its compiled copy
        check_unchanged(project, since)
        for path, new in ready.items():
            os.replace(new, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for new in ready.values():
            Path(new).unlink(missing_ok=True)
