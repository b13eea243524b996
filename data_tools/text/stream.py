"""A text file, however it was compressed and encoded, as blocks of whole UTF-8 lines that end in LF."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import math
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Callable, Iterator, NamedTuple

import charset_normalizer
import numpy as np

from common.base.errors import UserError

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20  # with less, threads spend their time on handing each other the GIL
ENCODING_SAMPLE_BYTES = 1 << 20
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
ENCODING_ADVICE = "Name the file's encoding with --encoding, such as gb18030, big5 or latin-1."

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_HIVE_MARKS_AS_BLANKS = bytes.maketrans(b"\x01\x02\x03", b"   ")
_UNDECODED = "\udc80"  # stands for bytes that do not decode; no encoding gives it, and UTF-8 cannot hold it
codecs.register_error("mxzoo.undecoded", lambda error: (_UNDECODED, error.end))  # type: ignore[attr-defined]


class Block(NamedTuple):
    data: bytes
    line: int  # the number of its first line, from 1
    position: int  # how many bytes of the file on disk have been read
    unterminated: bool  # the file ends here, and its last LF was added

    def lines(self) -> list[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        return [(number, line) for number, line in enumerate(self.data.decode().split("\n"), self.line) if line.strip()]


def check_file(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder; name the files in it.")
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, which can be read only once; save its content to a file.")


def find_encoding(path: Path, given: str | None = None) -> str:
    """The encoding that was given, or else the one that charset-normalizer finds for the start of the file."""
    with _open(path) as (stream, _):
        start = stream.read(ENCODING_SAMPLE_BYTES)
    if start.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is a zip archive or a workbook; unpack it, or save the sheet as CSV.")
    if start[257:262] == b"ustar" and b"\0" in start[:257]:
        raise UserError(f"{path} is a tar archive; unpack it and name the file inside.")
    end = start.rfind(b"\n")
    if len(start) == ENCODING_SAMPLE_BYTES and end > 0:
        start = start[: end + end % 2]  # between two characters, in each of the encodings
    encoding = given or _likeliest_encoding(start)
    if encoding is None:
        raise UserError(f"{path} is not a text file in UTF-8, UTF-16, GB18030 or cp1252. {ENCODING_ADVICE}")
    encoding = codecs.lookup(encoding).name
    if "\0" in start[:1024].decode(encoding, "ignore"):
        raise UserError(f"{path} is not a text file in {encoding}: it holds NUL bytes. {ENCODING_ADVICE}")
    return encoding


def _likeliest_encoding(start: bytes) -> str | None:
    """Ids are in no language and look messy, so both limits are off, and valid UTF-8 is never outvoted."""
    matches = charset_normalizer.from_bytes(
        start.translate(_HIVE_MARKS_AS_BLANKS),
        cp_isolation=ENCODINGS,
        threshold=math.inf,
        language_threshold=math.inf,
        preemptive_behaviour=False,
    )
    ranked = sorted(matches, key=lambda match: match.encoding != "utf_8" or "\0" in str(match)[:1024])
    return ranked[0].encoding if ranked else None


def read_blocks(path: Path, encoding: str | None = None) -> Iterator[Block]:
    encoding = encoding or find_encoding(path)
    line, rest = 1, b""
    for text, position in _read_text(path, encoding):
        try:
            chunk = text if isinstance(text, bytes) else text.encode()
        except UnicodeEncodeError as error:
            line += len((rest + error.object[: error.start].encode() + b"?").splitlines()) - 1
            raise UserError(f"{path}, line {line}: the text is not valid {encoding}. {ENCODING_ADVICE}") from None
        unterminated = not chunk and not rest.endswith(b"\r")
        if rest and not chunk:
            chunk = b"\n"
        # A final CR waits for the next chunk, which may begin with its LF.
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, len(chunk) - 1) + 1
        data, rest = (b"".join([rest, memoryview(chunk)[:end]]), chunk[end:]) if end else (b"", rest + chunk)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if (data.find(b"\n") if data else len(rest)) > MAX_LINE_BYTES:
            raise UserError(f"{path}, line {line}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        if data:
            yield Block(data if data.isascii() else _without_byte_order_marks(data), line, position, unterminated)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # faster than bytes.count


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Most callers want only the first few."""
    for block in read_blocks(path, encoding):
        for number, data in enumerate(io.BytesIO(block.data), block.line):
            line = data[:-1].decode()
            if line.strip():
                yield number, line


def _read_text(path: Path, encoding: str) -> Iterator[tuple[str | bytes, int]]:
    """Pieces of text, and an empty one at the end, each with how many bytes of the file have been read.

    ASCII in a UTF-8 file stays bytes, as decoding and encoding it would only copy it twice, and under the GIL.
    """
    decoder = codecs.getincrementaldecoder(encoding)("mxzoo.undecoded")
    with _open(path) as (stream, file):
        for chunk in iter(lambda: stream.read(BLOCK_BYTES), b""):
            is_ready = encoding == "utf-8" and not decoder.getstate()[0] and chunk.isascii()
            text = chunk if is_ready else decoder.decode(chunk)
            if text:
                yield text, file.tell()
        yield decoder.decode(b"", True), file.tell()


@contextmanager
def _open(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The decompressed bytes, and the file that they come from."""
    check_file(path)
    try:
        with path.open("rb") as file:
            magic = file.peek(16)
            yield next((open_(file) for start, open_ in _DECOMPRESSORS.items() if magic.startswith(start)), file), file
    except EOFError:
        raise UserError(f"{path} ends in the middle of its compressed data; copy or download it again.") from None
    except (OSError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _without_byte_order_marks(data: bytes) -> bytes:
    """Files that were joined with `cat` have one at the start of later lines too."""
    return (b"\n" + data).replace(b"\n" + codecs.BOM_UTF8, b"\n")[1:]
