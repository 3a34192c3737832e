import html
import re
import shlex
from pathlib import Path

import redan


def commands(folder):
    page = Path(folder, "report.html").read_text("utf-8")
    return [html.unescape(line) for line in re.findall("<pre>(.*?)</pre>", page)]


def output_of(command, option="--out"):
    words = shlex.split(command)
    return Path(words[words.index(option) + 1])


def saved(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_commands_in_an_audits_report_run(run):
    assert run("redan train apps.csv --model linear --test-out test.csv --out 'my model.redan'")[0] == 0
    options = "--label label --malicious malicious --budget 1 --fpr 0.1 --limit 30 --seed 4 --family family"
    assert run(f"redan audit 'my model.redan' test.csv {options} --out first")[0] == 0
    harden, gate, repeat = commands("first")
    assert run(repeat)[0] == 0
    assert saved(output_of(repeat)) == saved("first")
    assert "--require" in gate
    assert run(gate)[0] == 0
    assert "test.csv" not in harden
    assert run(f"{harden.replace('TRAINING_DATA', 'apps.csv')} --method sec-svm --test-out held.csv")[0] == 0

    folder = output_of(harden, "--report")
    before = saved(folder)
    audit, _, _, repeat = commands(folder)
    (folder / "report.html").unlink()
    assert "proven at cost 1" in run(f"redan report {folder}")[1]
    assert saved(folder) == before
    assert run(audit)[0] == 0
    assert run(repeat)[0] == 0
    assert output_of(repeat) != output_of(harden)
    assert output_of(repeat).read_bytes() == output_of(harden).read_bytes()
    assert run(f"redan report {folder} --csv")[0] == 2


def test_an_audit_of_training_data_suggests_hardening_on_it_and_no_gate(run):
    run("redan train apps.csv --model linear --out m.redan")
    run("redan audit m.redan apps.csv --budget 1 --out run")
    harden, _ = commands("run")
    assert harden.startswith("redan harden apps.csv ")


def test_each_audit_suggests_outputs_of_its_own(run):
    outputs = [Path("hardened.redan"), Path("run")]
    for seed in (0, 1):
        run(f"redan train apps.csv --model linear --seed {seed} --test-out test.csv --out hardened.redan")
        run("redan audit hardened.redan test.csv --budget 5 --out run")
        outputs += [output_of(command) for command in commands("run") if "--out" in command]
    assert len(set(outputs)) == 6


def test_a_hardened_model_shows_itself(run):
    model = redan.harden("apps.csv", budget=1, fpr=0.1, method="sec-svm")
    assert model._repr_html_().startswith("<iframe") and "proven to keep" in model.report.markdown()
    model.report.save("hardening")
    assert run("redan report hardening --markdown")[1] == model.report.markdown()


def test_compare_ranks_or_exits_with_2(run):
    assert run("redan train apps.csv --model linear --out m.redan")[0] == 0
    for name, options in {"a": "--budget 2", "b": "--budget 2 --threshold 0.9", "c": "--budget 3"}.items():
        assert run(f"redan audit m.redan apps.csv {options} --out {name}")[0] == 0
    status, said = run("redan compare a b --out both")
    assert status == 0 and "rank" in said and run("redan report both") == (0, said)
    assert run("redan compare a b --markdown")[1] == redan.compare("a", "b").markdown()
    status, said = run("redan compare a c")
    assert status == 2 and "not ranked" in said and "Give the same --budget" in said
    before = saved("a")
    for words in ("a", "a a", "a absent", "a b --out a"):
        status, said = run(f"redan compare {words}")
        assert status == 2 and len(said.splitlines()) == 1, said
    assert saved("a") == before


def test_a_study_that_needs_data_asks_for_it(run):
    status, said = run("redan reproduce mtd")
    assert status == 2 and "--data" in said
