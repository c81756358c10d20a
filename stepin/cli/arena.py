"""Commands for real transcripts, and the models that served them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepin.cli import options as o
from stepin.cli.output import print_json, print_result, print_sentences, print_table, tell

Traces = Annotated[list[Path], Argument(metavar="FILE...", help="Traces, folders of them, or an imported table.")]
Rules = Annotated[Path | None, Option(metavar="RULES.toml", help="More phrases and examples, in any language.")]
Weights = Annotated[Path | None, Option(metavar="WEIGHTS.toml", help="Of the dimensions. Default: equal.")]
Labels = Annotated[Path | None, Option(metavar="FILE", help="A sample from stepin signals, with its labels filled in.")]
Reference = Annotated[o.Names, Option(metavar="MODEL", help="One to measure against. Repeatable. Default: all.")]
_LEAST_SECRET = 16


def _secret(path: Path) -> str:
    from ope.errors import InputError
    from ope.files.text import read_text

    if len(secret := read_text(path, InputError, 2**16).strip()) < _LEAST_SECRET:
        raise InputError(f"{path}: holds under {_LEAST_SECRET} characters. Put a long random text in it.")
    return secret


def import_(
    files: Traces,
    out: Annotated[Path, Option(metavar="PATH", help="The table: .csv, .jsonl, or else Parquet.")],
    key_file: Annotated[
        Path | None, Option(metavar="PATH", help="A secret that hashes user ids alike each time.")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Read other tools' traces into one anonymized table."""
    from stepin.traces import import_traces

    counts = import_traces(files, out, key=_secret(key_file).encode() if key_file else None, overwrite=overwrite)
    if as_json:
        return print_json(counts)
    print_table(counts.astype({"mean_outcome": float}))
    return tell(f"Wrote {out}. Next: stepin describe, signals or arena.")


def describe(
    files: Traces,
    eligible: Annotated[str, Option(metavar="RULE", help="Count the calls that this would give a coin.")] = "always",
    as_json: o.Json = False,
) -> None:
    """Summarize traces that had no coin: pass^k, error rates and eligible calls."""
    from stepin import traces

    print_result(traces.describe(files, eligible), as_json)


def signals(
    files: Traces,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write every signal with its text, or the sample.")
    ] = None,
    sample: Annotated[int | None, Option(metavar="N", min=1, help="Draw this many sessions for you to label.")] = None,
    labels: Labels = None,
    rules: Rules = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Find feedback in transcripts, and check it against labels of your own."""
    from itertools import chain

    from ope.errors import InputError
    from ope.files.spreadsheets import escaped
    from ope.files.writing import check_free, staged
    from stepin.arena.scoring import score_sessions
    from stepin.signals import labels as checks
    from stepin.signals.feedback import Feedback
    from stepin.signals.turns import signal_rows
    from stepin.traces.importing import batches_of

    if (sample and not out) or (labels and (sample or out)):
        raise InputError("Give --sample N with --out FILE.csv, or --labels FILE alone.")
    if out:
        check_free(out, overwrite)
    if labels:
        summary = rows = score_sessions(batches_of(files), Feedback(rules), checks.read_labels(labels)).agreement
    elif sample:
        rows = checks.sample(chain.from_iterable(batches_of(files)), sample, seed)
        summary = rows.agg({"session": "nunique", "turn": "size"}).add_suffix("s").to_frame().T
    else:
        rows = signal_rows(batches_of(files), Feedback(rules))
        summary = rows.groupby(["signal", "by"]).size().reset_index(name="turns")
    if out:
        with staged(out, overwrite) as draft:
            escaped(rows).to_csv(draft, index=False, encoding="utf-8-sig")
        tell(f"Wrote {out}." + f" Label every row with any of: {', '.join(checks.LABELS)}." * bool(sample))
    (print_json if as_json else print_table)(summary)


def arena(
    files: Annotated[
        list[Path], Argument(metavar="TABLE", help="A row per session; or traces, or a server's database.")
    ],
    score: Annotated[str | None, Option(metavar="COLUMN", help="The column, or the dimension, to rank by.")] = None,
    out: Annotated[Path | None, Option(metavar="PAGE.html", help="Also write the report.")] = None,
    by: Annotated[
        str | None, Option(metavar="WHAT", help="Print by pair, time, task_type, segment or dimension.")
    ] = None,
    reference: Reference = None,
    sticky: Annotated[bool | None, Option(help="Whether users keep their model. Default: as the data show.")] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Keep sessions from then on.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Keep sessions before then.")] = None,
    task_type: Annotated[str | None, Option(metavar="NAME", help="Keep this task type.")] = None,
    window: Annotated[str | None, Option(metavar="LENGTH", help="Of a trend, as in 7d. Default: a sixth.")] = None,
    weights: Weights = None,
    rules: Rules = None,
    labels: Labels = None,
    map: o.Map = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Rank models by what their sessions show."""
    from ope.errors import gathered_warnings
    from ope.files.writing import check_free, staged
    from stepin.arena import rank
    from stepin.specs import column_map

    if out:
        check_free(out := o.page_path(out), overwrite)
    with gathered_warnings() as warnings:
        result = rank(
            files,
            score=score,
            reference=reference,
            sticky=sticky,
            weights=weights,
            rules=rules,
            labels=labels,
            since=since,
            until=until,
            task_type=task_type,
            window=window,
            map=column_map(map or []),
        )
    table = None if by is None else result.pairs if by == "pair" else result.trends if by == "time" else result.by(by)
    if out:
        from stepin.arena.page import render

        with staged(out, overwrite) as draft:
            draft.write_text(render(result, warnings), encoding="utf-8")
        tell(f"Wrote {out}")
    if table is None:
        return print_result(result, as_json)
    if as_json:
        return print_json(table)
    print_table(table)
    return print_sentences(result.notes)


def serve(
    database: Annotated[Path, Argument(metavar="ARENA.db", help="Made if it does not exist.")] = Path("arena.db"),
    model: Annotated[o.Names, Option(metavar="NAME[=SHARE]", help="One to assign to new users. Repeatable.")] = None,
    reference: Reference = None,
    weights: Weights = None,
    rules: Rules = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs --token-file.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535)] = 8000,
    token_file: Annotated[Path | None, Option(metavar="PATH", help="A secret that every request must carry.")] = None,
) -> None:
    """Take sessions, hand out models, and serve the leaderboard."""
    from ope.errors import InputError, needing
    from stepin.arena.server import is_loopback, make_app
    from stepin.specs import limits_from

    with needing("serve"):
        import uvicorn

    if not (token_file or is_loopback(host)):
        raise InputError("Other machines could reach that address, so it needs a token. Give --token-file PATH.")
    shares = limits_from(each if "=" in each else f"{each}=1" for each in model or ())
    token = _secret(token_file) if token_file else None
    uvicorn.run(make_app(database, shares, token, reference, weights, rules), host=host, port=port)


def traffic(
    sessions: Annotated[int, Option(metavar="N", help="How many.")],
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Where to write their transcripts.")],
    sticky: Annotated[bool, Option("--sticky", help="Users keep their model, and return more if it is good.")] = False,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Simulate sessions of models whose skills are known."""
    import sim

    world = sim.Traffic(sticky=sticky)
    world.write(out, sessions, seed=seed, overwrite=overwrite)
    (print_json if as_json else print_table)(world.truth())
    tell(f"Wrote {out}. Its worst model is sent the easiest tasks; net is each model's true one on completion.")
