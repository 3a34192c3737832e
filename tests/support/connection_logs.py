"""Records written as sensors write them, and the slow twin of the window features."""

import math
import statistics
from collections import Counter

import numpy as np
import polars as pl

from redan.scan.records import AMOUNTS, ConnState, Proto, Service, address_text, history_bits, history_text


def is_unsolicited(records):
    """SYN-ACKs that answer no SYN: a probe, or the echo of a flood that forged the target's address."""
    history = records["history"]
    return (history & history_bits("Hh") != 0) & (history & history_bits("SsDd") == 0)


def _spelled(codes, spell):
    distinct, index = np.unique(codes, return_inverse=True)
    return pl.Series([spell(int(code)) for code in distinct], dtype=pl.String).gather(index)


def zeek_frame(records):
    """Zeek's columns, null where it leaves a field unset. IPv4 only."""
    amounts = {name: pl.Series(records[name].astype(np.int64)) for name in AMOUNTS[1:]}
    numbered = pl.select(pl.format("CoyZrY2g7{}", pl.int_range(len(records)) + 10**8)).to_series()
    frame = pl.DataFrame(
        {
            "ts": records["ts"].round(6),
            "uid": records["uid"].astype(str) if records["uid"].astype(bool).any() else numbered,
            "id.orig_h": _spelled(records["source"], address_text),
            "id.orig_p": records["source_port"].copy(),
            "id.resp_h": _spelled(records["target"], address_text),
            "id.resp_p": records["port"].copy(),
            "proto": _spelled(records["proto"], lambda code: Proto(code).name.lower()),
            "service": _spelled(
                records["service"], lambda code: Service(code).name.lower() if code else None
            ),
            "duration": records["duration"].astype(float).round(6),
            "orig_bytes": amounts["orig_bytes"],
            "resp_bytes": amounts["resp_bytes"],
            "conn_state": _spelled(records["state"], lambda code: ConnState(code).name),
            "local_orig": np.ones(len(records), bool),
            "local_resp": np.zeros(len(records), bool),
            "missed_bytes": amounts["missed_bytes"],
            "history": _spelled(records["history"], lambda bits: history_text(bits) or None),
            **{name: amounts[name] for name in ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")},
        }
    )
    unset = pl.col("duration", "orig_bytes", "resp_bytes")
    return frame.with_columns(pl.when(pl.col("duration") > 0).then(unset))


def zeek_tsv(records, header=True, frame=None):
    frame = zeek_frame(records) if frame is None else frame
    frame = frame.with_columns(pl.col(pl.Boolean).replace_strict({True: "T", False: "F"}))
    rows = frame.write_csv(separator="\t", null_value="-", include_header=False, float_precision=6)
    top = "#separator \\x09\n#unset_field\t-\n#path\tconn\n#fields\t" + "\t".join(frame.columns) + "\n"
    return (top * header + rows).encode()


def zeek_json(records, frame=None):
    text = (zeek_frame(records) if frame is None else frame).write_ndjson()
    for name in ("service", "duration", "orig_bytes", "resp_bytes", "history"):
        text = text.replace(f'"{name}":null,', "")
    return text.encode()


def as_dicts(records):
    return [dict(zip(records.dtype.names, record, strict=True)) for record in records.tolist()]


def slow_features(past):
    """The features of the last of one source's records, straight from their definitions."""
    last, log = past[-1], math.log1p
    times = [round(record["ts"] * 1e6) for record in past]
    sent, received = last["orig_ip_bytes"], last["resp_ip_bytes"]
    row = [log(last[name]) for name in AMOUNTS]
    for name, kinds in (("proto", 3), ("state", 13), ("service", 10)):
        row += [last[name] == code for code in range(kinds)]
    for port in (last["source_port"], last["port"]):
        row += [port < 1024, 1024 <= port < 49152, port >= 49152]
    row += [log(sent / max(last["orig_pkts"], 1)), log(received / max(last["resp_pkts"], 1))]
    row += [sent / max(sent + received, 1), log(min((times[-1] - times[-2]) / 1e6, 60) if past[1:] else 60)]
    for seconds in (3, 5, 10, 30, 60):
        inside = [time for time in times if time > times[-1] - seconds * 10**6]
        flows, window = len(inside), past[-len(inside) :]
        row.append(log(flows))
        for names in (["target"], ["port"], ["target", "port"], ["source_port"]):
            row.append(log(len({tuple(record[name] for name in names) for record in window})))
        shares = [count / flows for count in Counter(record["port"] for record in window).values()]
        row.append(-sum(share * math.log2(share) for share in shares))
        states = Counter(record["state"] for record in window)
        row += [states[code] / flows for code in range(8)]
        row.append(sum(record["resp_pkts"] == 0 for record in window) / flows)
        gaps = np.diff(inside) / 1e6 if flows > 1 else np.zeros(1)
        row += [log(gaps.mean()), log(gaps.std())]
        row += [log(statistics.fmean(each[name] for each in window)) for name in ("duration", *AMOUNTS[4:])]
    return row
