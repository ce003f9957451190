import json
import pickle
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from commands import ROOT
from fresh import MIB, held_bytes, in_fresh_process, train
from harness import ALL, BOTH, needs_paging, needs_pool, observe, squeezed_run
from programs import batch, mlp, residual_mlp
from programs import train as train_steps

import superneurons
from superneurons import Report
from superneurons._report import stored
from superneurons._report.rows import fold

VERSION_1 = ROOT / "tests/fixtures/report-v1.json"
NAME = "<script>alert(1)</script>\x1b[31m\udc80"


@pytest.fixture(scope="module")
def report():
    model = torch.nn.Sequential()
    model.add_module(NAME, mlp(6))
    run = squeezed_run(room_bytes=20_000)
    observe(lambda: train_steps(model), run)
    return run.report()


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ([f"blocks.{index}.fc1" for index in range(12)], "blocks.[0-11].fc1"),
        (["0.a.3", "1.a.3", "4.a.3"], "[0-1,4].a.3"),
        ([str(index) for index in range(0, 40, 2)], "[0,…,38]"),
        ([""], ""),
    ],
)
def test_identical_layers_are_folded(names, folded):
    assert fold(names) == folded


def test_the_table_names_modules_as_text_and_gives_reasons(report):
    assert "\\x1b[31m\\udc80.[" in str(report)
    assert "to redo" in str(report)
    assert all(line.isprintable() for line in str(report).splitlines())


def test_the_page_is_self_contained_and_keeps_names_as_text(report, tmp_path):
    report.save(tmp_path / "report.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert tags.count("polygon") == 8
    assert not {"script", "link", "src", "href"} & set(tags)
    assert any(text.startswith("<script>alert(1)</script>") for text in texts)


def test_the_timeline_has_no_overlapping_slices(report, tmp_path):
    report.save(tmp_path / "step.trace.json")
    events = json.loads((tmp_path / "step.trace.json").read_text())["traceEvents"]
    ends = {}
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= ends.get(event["tid"], 0)
        ends[event["tid"]] = event["ts"] + event["dur"]
    assert ends


def test_json_and_pickle_keep_everything(report, tmp_path):
    report.save(tmp_path / "report.json")
    for copy in (Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(report))):
        assert copy == report
        assert copy._prediction == report._prediction


@pytest.mark.parametrize("version", range(1, stored.VERSION + 1))
def test_every_format_version_opens_whole(version, tmp_path):
    path = ROOT / f"tests/fixtures/report-v{version}.json"
    Report.load(path).save(tmp_path / "again.json")

    def fields(text):
        """A field that a later version added is null."""
        return json.loads(text, object_hook=lambda each: {k: v for k, v in each.items() if v is not None})

    assert fields(path.read_text())["version"] == version
    added = {"encoded_bytes": 0, "encoding_saved_bytes": 0, "largest_error": 0, "sliced_ops": 0}
    again = fields((tmp_path / "again.json").read_text())
    assert again | {"version": version} == added | fields(path.read_text())


def test_encoding_and_slicing_are_mentioned_only_if_they_happened(report):
    busy = replace(
        report, encoded_bytes=8 * MIB, encoding_saved_bytes=7 * MIB, largest_error=0.125, sliced_ops=3
    )
    for words in ("which saved 7", "over 0.12 of", "3 ops ran slice by slice"):
        assert words in str(busy)
        assert words in busy._repr_html_()
    assert "encoded" not in str(report)
    assert "sliced" not in str(report)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "is not a report, or is damaged"),
        (lambda text: "[" * 50_000, "is not a report"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade superneurons"),
        (lambda text: text.replace('"steps": ', '"steps": -'), "'steps' is missing or invalid"),
        (lambda text: text.replace('"why"', '"what"'), "'why' is missing"),
        (lambda text: text + " " * MIB, "is over 1 MiB"),
    ],
)
def test_a_bad_file_is_explained(damage, message, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MAX_FILE_BYTES", MIB)
    (tmp_path / "bad.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "bad.json")


def test_nothing_is_predicted_before_the_first_step():
    report = superneurons.budget(device="cpu").report()
    assert (report.smallest_budget_bytes, report.predicted_step_seconds()) == (None, {})


@needs_paging
@pytest.mark.parametrize(
    "techniques", [pytest.param(None, marks=pytest.mark.full_size), BOTH], ids=["paging", "no paging"]
)
def test_the_smallest_budget_trains_and_a_tenth_of_the_step_memory_less_does_not(techniques):
    ample = train(residual_mlp, "pool", steps=1, size="auto", techniques=techniques)
    smallest_bytes, seconds = (
        ample.report.smallest_budget_bytes,
        list(ample.report.predicted_step_seconds().values()),
    )
    assert seconds[0] > seconds[-1]
    assert (
        train(residual_mlp, "pool", steps=2, size=smallest_bytes, techniques=techniques).peak_bytes
        <= smallest_bytes
    )
    with pytest.raises(superneurons.BudgetError):
        train(residual_mlp, "pool", size=smallest_bytes - ample.step_bytes // 10, techniques=techniques)


def _find_batch_sizes():
    layer, state = torch.nn.Linear(16, MIB // 4), torch.get_rng_state()
    found = superneurons.find_batch_sizes(
        lambda batch: layer(torch.randn(batch, 16)).sum().backward(), held_bytes() + 150 * MIB, device="cpu"
    )
    return found, torch.equal(state, torch.get_rng_state())


@needs_pool
def test_the_largest_and_the_fastest_batch_are_found():
    """A sample takes 1 MiB in forward, and up to as much again in backward."""
    found, kept_random_state = in_fresh_process(_find_batch_sizes)
    assert 40 <= found.largest <= 150
    assert found.samples_per_second[found.fastest] == max(found.samples_per_second.values())
    assert kept_random_state


def test_a_whole_step_is_predicted_with_its_update():
    run = squeezed_run(room_bytes=20_000)
    observe(lambda: train_steps(mlp(6)), run)
    report = run.report()
    whole, parts = report.predicted_whole_step_seconds(), report.predicted_step_seconds()
    assert whole.keys() == {report.budget_bytes, *parts}
    assert all(whole[budget_bytes] > seconds for budget_bytes, seconds in parts.items())
    assert Report.load(VERSION_1).predicted_whole_step_seconds() == {}


def test_a_run_whose_steps_all_differ_says_why_it_has_no_plan():
    run = squeezed_run(room_bytes=20_000)
    observe(lambda: [mlp(depth)(batch()).sum().backward() for depth in range(3, 13)], run)
    assert "Most steps ran without a plan" in str(run.report())


@needs_paging
def test_paged_state_is_named_and_its_wear_is_warned_of_once(monkeypatch):
    monkeypatch.setattr("superneurons._engine.remarks._TELLING_BYTES", 1)
    monkeypatch.setattr("superneurons._engine.remarks._ENDURANCE_BYTES", 1e9)
    run = squeezed_run("pool", ALL)

    def program():
        model = mlp(3)
        return train_steps(model, optimizer=torch.optim.AdamW(model.parameters()))

    with pytest.warns(RuntimeWarning, match="TB of writes a day") as warned:
        observe(program, run)
    report = run.report()
    assert len(warned) == 1
    assert any("writes a day" in note for note in report.notes)
    paged = {row.op for row in report._rows if row.action == "page" and row.where == "[0,2,4].weight"}
    assert paged == {"weight", "gradient", "AdamW state"}
