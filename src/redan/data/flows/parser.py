"""The parser of connection logs: Zeek's TSV and JSON, Suricata's JSON, and other sensors' delimited exports.

It turns lines into columns of cells, and knows nothing of what the cells mean. A log may change its header
midway, as joined or rotated logs do, and each line is read under the header above it.

A *strict* parser, as tables use, refuses a line with the wrong number of cells. A *lenient* one, as
`redan watch` uses, gives null for the cells that it cannot find, so that one broken line stops nothing.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.core.text import plural
from redan.data import roles
from redan.data.flows.sensors import FLAGS, SURICATA, sensor_of
from redan.data.formats.dialect import Dialect, sniff
from redan.data.formats.jsonlines import try_read_ndjson
from redan.data.raw_table import clean_names
from redan.data.streams import decode

_DIRECTIVES = re.compile(rb"(?:#[^\n]*\n)+")
_FIELDS_DIRECTIVE = re.compile(r"#fields([\x00-\x7f])(.+)")
# No sensor writes a longer line of JSON, and a parser could exhaust its stack on one.
_MAX_JSON_BYTES = 2**13
# Zeek's JSON leaves out unset keys, so the keys are gathered from this many records.
_JSON_SAMPLE_LINES = 20
_EVE_START = re.compile(rb'\s*\{(?=.*"timestamp":)(?!.*"flow\.start":).*"event_type":')
# The keys that are read of Suricata's flow events, which the first lines of its log need not show.
EVE_NUMBERS = ("src_port", "dest_port", *SURICATA.features[:5])
_EVE_KEYS = (
    *("timestamp", "event_type", *SURICATA.columns.values(), "app_proto", "flow.state", "flow.reason"),
    *("flow.alerted", "tcp.tcp_flags", "tcp.state", *(f"tcp.{flag}" for flag in FLAGS)),
)
# A VPC flow log in the default format, with no header. CloudWatch's export puts a time before each line.
_VPC_START = re.compile(rb"(\S+Z )?2 (\d{12}|unknown) eni-")
_VPC_COLUMNS = (
    *("timestamp", "version", "account-id", "interface-id", "srcaddr", "dstaddr", "srcport", "dstport"),
    *("protocol", "packets", "bytes", "start", "end", "action", "log-status"),
)
# UNSW-NB15's published files have no header either. A line starts with an address, and has two times.
_UNSW_LINE = re.compile(rb"(?m)^\W?\d+(\.\d+){3}\W.*\W(1\d{9}(\.0)?\W{1,3}){2}")
_UNSW_COLUMNS = (
    "srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service Sload Dload Spkts "
    "Dpkts swin dwin stcpb dtcpb smeansz dmeansz trans_depth res_bdy_len Sjit Djit Stime Ltime Sintpkt "
    "Dintpkt tcprtt synack ackdat is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd "
    "ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm attack_cat "
    "Label"
)


@dataclass(frozen=True)
class LogHeader:
    """How the lines of a log are laid out."""

    columns: tuple[str, ...]
    # None for JSON.
    separator: str | None
    # Whether it is a CSV header, whose cells may be quoted, and not one of Zeek's.
    is_csv: bool = False
    # The keys of JSON records that hold something other than numbers.
    text_keys: frozenset[str] = frozenset()
    # Whether the records are Suricata's events, in which a dot in a name leads into an object.
    is_eve: bool = False


@dataclass(frozen=True)
class LineBatch:
    """Consecutive lines under one header. `cells` has one row for each line, blank lines included."""

    header: LogHeader
    cells: pl.DataFrame
    text: bytes
    # The number of each line in its file.
    lines: Ints

    def without_fillers(self, rows: Sequence[int]) -> list[int]:
        """Those of `rows` whose line is neither empty, nor a repeat of the header, nor a sensor's summary."""
        lines = self.text.split(b"\n")
        names = [name.encode() for name in self.cells.columns]
        sensor = sensor_of(self.header.columns)

        def is_filler(line: bytes) -> bool:
            if sensor and sensor.filler and sensor.filler.search(line):
                return True
            repeats_header = self.header.is_csv and all(name in line for name in names)
            return repeats_header or not line.strip(b' \t\r,;|"')

        return [row for row in rows if not is_filler(lines[row])]


class LogParser:
    """Parses the text of one log, in order.

    `select` gives the columns to read under a header, or raises `InputError` if the header will not do.
    `numeric_keys` are JSON keys that are taken to hold numbers if the first records lack them.
    """

    def __init__(
        self,
        source: str,
        *,
        strict: bool,
        select: Callable[[LogHeader], Sequence[str]] = lambda header: header.columns,
        numeric_keys: Sequence[str] = (),
    ) -> None:
        self._source = source
        self._strict = strict
        self._select = select
        self._numeric_keys = numeric_keys
        self._header: LogHeader | None = None
        self._selected: Sequence[str] = ()
        self._next_line = 1
        self._expects_header = True

    def restart(self) -> None:
        """Take a new file. With no header, as when a log was emptied under its writer, the last one holds."""
        self._next_line = 1
        self._expects_header = True

    def feed(self, text: bytes) -> Iterator[LineBatch]:
        """The cells of the next lines. `text` ends with a line feed."""
        start = 0
        while start < len(text):
            if directives := _DIRECTIVES.match(text, start):
                end = directives.end()
                self._read_directives(directives[0])
            else:
                end = _next_directive(text, start)
                if batch := self._read_lines(text[start:end]):
                    yield batch
            start = end

    def _read_directives(self, text: bytes) -> None:
        self._next_line += text.count(b"\n")
        for line in decode(text).splitlines():
            if line.startswith("#path") and not (kind := line[len("#path ") :]).startswith("conn"):
                raise InputError(f"{self._source} is Zeek's {kind[:40]!r} log. Give its conn.log.")
            if fields := _FIELDS_DIRECTIVE.fullmatch(line):
                separator, names = fields.groups()
                limits.COLUMNS.check(names.count(separator), self._source)
                self._use(LogHeader(clean_names(names.split(separator)), separator))

    def _use(self, header: LogHeader) -> None:
        self._selected = self._select(header)
        self._header = header
        self._expects_header = False

    def _read_lines(self, text: bytes) -> LineBatch | None:
        first_line = self._next_line
        # NumPy counts several times faster than `bytes.count`.
        self._next_line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        if self._expects_header and not text.isspace():
            header_lines = self._detect_header(text)
            text = text.split(b"\n", header_lines)[-1]
            first_line += header_lines
        if self._header is None or not text or text.isspace():
            return None
        numbers = None
        if self._header.is_eve:
            text, numbers = _flow_events(text)
            if not text:
                return None
        if self._header.separator is None:
            cells = self._json_cells(text, self._header)
        else:
            cells = self._delimited_cells(text, self._header, self._header.separator, first_line)
        return LineBatch(
            self._header, cells, text, first_line + (np.arange(cells.height) if numbers is None else numbers)
        )

    def _detect_header(self, text: bytes) -> int:
        """Learn the layout of a log with no `#fields` line. Returns the lines above its records."""
        if self._strict:
            raise InputError(
                f"{self._source} is a Zeek log with no #fields line. Give the log with its whole header."
            )
        try:
            header = _json_header(text)
            lines = 0
            if header is None:
                dialect = sniff_log(text, self._source)
                header = LogHeader(dialect.names, dialect.separator, is_csv=True)
                lines = dialect.preamble
            self._use(header)
        except InputError:
            if self._header is None:
                raise
            self._expects_header = False
            return 0
        return lines

    def _delimited_cells(
        self, text: bytes, header: LogHeader, separator: str, first_line: int
    ) -> pl.DataFrame:
        # Positions stand for names, some of which Polars would read as patterns. The row that gives them also
        # fixes the width, whatever the first record's is.
        positions = separator.join(map(str, range(len(header.columns)))).encode()
        names = {str(header.columns.index(name)): name for name in self._selected}
        try:
            frame = pl.read_csv(
                positions + b"\n" + text,
                separator=separator,
                quote_char='"' if header.is_csv else None,
                columns=list(names),
                infer_schema=False,
                truncate_ragged_lines=True,
                encoding="utf8-lossy",
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self._source} is not valid CSV before line {self._next_line}. Check its quotes."
            ) from error
        if self._strict:
            separators_add_up = text.count(separator.encode()) == frame.height * (len(header.columns) - 1)
            if not separators_add_up or frame.to_series(-1).has_nulls():
                self._refuse_ragged_lines(text, len(header.columns), separator, first_line)
        return pl.DataFrame([frame[position].alias(name) for position, name in names.items()])

    def _refuse_ragged_lines(self, text: bytes, width: int, separator: str, first_line: int) -> None:
        for number, line in enumerate(decode(text).split("\n"), first_line):
            cells = line.split(separator)
            if line.strip() and (len(cells) < width or any(map(str.strip, cells[width:]))):
                raise InputError(
                    f"{self._source}, line {number}, has {plural(len(cells), 'cell')} where #fields names "
                    f"{width:,}; it starts {cells[0][:40]!r}. Complete or delete that line."
                )

    def _json_cells(self, text: bytes, header: LogHeader) -> pl.DataFrame:
        numeric = {*header.columns, *self._numeric_keys} - header.text_keys
        schema = {name: pl.Float64 if name in numeric else pl.String for name in self._selected}
        line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        is_plain = np.diff(line_ends, prepend=0).max() <= _MAX_JSON_BYTES and text.startswith(b"{")
        nested = _nested(schema) if header.is_eve else schema
        if is_plain and (frame := try_read_ndjson(text, len(line_ends), nested)) is not None:
            return (
                frame.unnest(pl.selectors.struct(), separator=".").select(*schema) if header.is_eve else frame
            )
        # Polars fails as a whole on one broken line, so such text is parsed line by line.
        records = [_json_record(line) for line in text.split(b"\n")[:-1]]
        if header.is_eve:
            records = list(map(flattened, records))
        return pl.DataFrame(
            pl.Series(name, [_cell_text(record.get(name)) for record in records], pl.String)
            for name in schema
        )


def is_eve(start: bytes) -> bool:
    """Whether a file that starts so is Suricata's eve.json."""
    return _EVE_START.match(start, endpos=_MAX_JSON_BYTES) is not None


def sniff_log(start: bytes, source: str) -> Dialect:
    """The dialect of a delimited file. The columns of a known log with no header get their names."""
    if found := _VPC_START.match(start):
        names = _VPC_COLUMNS if found[1] else _VPC_COLUMNS[1:]
        return Dialect(" ", names=names, header=names)
    dialect = sniff(start, source)
    unsw = tuple(_UNSW_COLUMNS.split())
    if not dialect.header and len(dialect.names) == len(unsw) and _UNSW_LINE.search(start[:_MAX_JSON_BYTES]):
        return replace(dialect, names=unsw, header=unsw, notes=("The columns are read as UNSW-NB15's.",))
    return dialect


def flattened(record: Mapping[str, object]) -> dict[str, object]:
    """A record in which the keys of its objects stand under dotted names, such as `flow.age`."""
    objects = {name: value for name, value in record.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": cell for name, value in objects.items() for key, cell in value.items()}
    return {name: value for name, value in record.items() if name not in objects} | inner


def _cell_text(value: object) -> str | None:
    if isinstance(value, bool):
        return json.dumps(value)
    return None if value is None else ascii(value).strip("'")


def _nested(schema: Mapping[str, type[pl.DataType]]) -> dict[str, type[pl.DataType] | pl.Struct]:
    """The schema in which dotted names are the fields of structs."""
    objects: dict[str, dict[str, type[pl.DataType]]] = {}
    for name, dtype in schema.items():
        outer, _, inner = name.rpartition(".")
        objects.setdefault(outer, {})[inner] = dtype
    return {**objects.pop("", {}), **{name: pl.Struct(fields) for name, fields in objects.items()}}


def _flow_events(text: bytes) -> tuple[bytes, Ints]:
    """Suricata's lines but for its other events, and the position of each among all."""
    assert SURICATA.filler is not None
    lines = io.BytesIO(text).readlines()
    # Polars finds the usual spelling much sooner than a loop does.
    is_kept = pl.Series(lines, dtype=pl.Binary).bin.contains(b'"event_type":"flow"').to_numpy(writable=True)
    others = np.flatnonzero(~is_kept)
    is_kept[others] = [not SURICATA.filler.search(lines[at]) for at in others.tolist()]
    return text if is_kept.all() else b"".join(compress(lines, is_kept.tolist())), np.flatnonzero(is_kept)


def _next_directive(text: bytes, start: int) -> int:
    """Where the next line that starts with `#` begins, or the end of the text."""
    # A search for one byte is much quicker than one for two, and most text has no `#` at all.
    if text.find(b"#", start) < 0:
        return len(text)
    line_feed = text.find(b"\n#", start)
    return len(text) if line_feed < 0 else line_feed + 1


def _json_header(text: bytes) -> LogHeader | None:
    """The keys of the first lines, or None if none of those lines is a JSON object."""
    lines = text.split(b"\n", _JSON_SAMPLE_LINES)[:_JSON_SAMPLE_LINES]
    merged = {key: value for line in lines for key, value in _json_record(line).items()}
    if not merged:
        return None
    if any(map(is_eve, lines)):
        merged |= _json_record(_flow_events(text)[0].partition(b"\n")[0])
        keys = (*_EVE_KEYS, *filter(roles.names_label, merged))
        return LogHeader(keys, separator=None, text_keys=frozenset(keys).difference(EVE_NUMBERS), is_eve=True)
    text_keys = frozenset(key for key, value in merged.items() if type(value) not in (int, float))
    return LogHeader(tuple(merged), separator=None, text_keys=text_keys)


def _json_record(line: bytes) -> dict[str, object]:
    """The object on a line; an empty one if the line holds none."""
    try:
        record = json.loads(decode(line))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
