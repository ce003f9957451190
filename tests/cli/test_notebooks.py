"""`start`, `stop`, and a report's HTML, here and in a real IPython kernel."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest
import torch
from commands import ROOT, on_the_cpu
from harness import needs_pool, squeezed_run
from programs import mlp, train

import superneurons
from superneurons import Report


@pytest.fixture(autouse=True)
def _leaving_no_budget_on():
    yield
    superneurons.budget(device="cpu").start().stop()


def test_a_second_start_replaces_the_first_and_stop_puts_everything_back():
    original = torch.Tensor.numpy
    first = superneurons.budget(device="cpu").start()
    train(mlp(), steps=1)
    second = superneurons.budget(device="cpu").start().start()
    first.stop()
    train(mlp(), steps=2)
    second.stop()
    second.stop()
    train(mlp(), steps=1)
    assert (first.report().steps, second.report().steps) == (1, 2)
    assert torch.Tensor.numpy is original


def test_with_and_start_do_not_nest_in_either_order():
    run, other = superneurons.budget(device="cpu"), superneurons.budget(device="cpu")
    run.start()
    for inner in (run, other):
        with pytest.raises(RuntimeError, match=r"can't be nested.*stop\(\)"), inner:
            pass
    run.stop()
    with run:
        for inner in (run, other):
            with pytest.raises(RuntimeError, match="can't be nested"):
                inner.start()
        with pytest.raises(RuntimeError, match="Leave the `with`"):
            run.stop()
        train(mlp(), steps=1)
    assert run.report().steps == 1


def test_only_the_thread_that_started_a_budget_may_end_it_while_it_lives():
    run = superneurons.budget(device="cpu").start()
    with ThreadPoolExecutor(1) as other:
        for action in (run.stop, superneurons.budget(device="cpu").start):
            with pytest.raises(RuntimeError, match="started on the thread"):
                other.submit(action).result()
    run.stop()

    starter = threading.Thread(target=run.start)
    starter.start()
    starter.join()
    run.start()
    train(mlp(), steps=1)
    assert run.report().steps == 1


def test_the_figures_of_the_last_steps_add_up_to_the_report():
    model, run, steps = mlp(6), squeezed_run(room_bytes=40_000), []
    assert run.last_step() == {}
    for _ in range(3):
        with run:
            train(model, steps=1)
            steps.append(run.last_step())
    report = run.report()
    assert report.offloaded_bytes + report.recomputed_bytes > 0
    assert len(steps[0]) == 14
    for name in ("offloaded_bytes", "recomputed_bytes", "page_written_bytes", "page_read_bytes"):
        assert sum(step[name] for step in steps) == getattr(report, name)
    for name in ("seconds", "recompute_seconds", "waiting_seconds"):
        assert 0 <= sum(step[name] for step in steps) <= getattr(report, name) + 1e-9
    assert run.last_step()["peak_bytes"] == report.peak_bytes


def test_a_reports_styles_reach_nothing_else_in_a_notebook():
    html = Report.load(ROOT / "tests/fixtures/report-v1.json")._repr_html_()
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(html)
    assert tags[0] == "div"
    assert "polygon" in tags
    assert not {"html", "head", "meta", "body", "script", "link"} & set(tags)
    (style,) = re.findall(r"<style>(.*?)</style>", html, re.DOTALL)
    selectors = [each.split()[0] for rule in re.findall(r"([^{}]+)\{", style) for each in rule.split(",")]
    assert {each for each in selectors if not each.startswith("@")} == {".superneurons"}


SET_UP = """
import copy, psutil, superneurons, torch
model = torch.nn.Sequential(*(each for _ in range(12) for each in (torch.nn.Linear(32, 32), torch.nn.Tanh())))
plain = copy.deepcopy(model)
def step(model):
    model.zero_grad()
    model(torch.ones(65536, 32)).square().sum().backward()
plain(torch.ones(4096, 32)).sum().backward()
size = psutil.Process().memory_info().rss + (100 << 20)
"""
START = "run = superneurons.budget(size, device='cpu')\nrun.start()"


@pytest.fixture
def cell(tmp_path):
    """Runs code in a kernel, and returns its result by type, or the name of its error."""
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    transport = {} if sys.platform == "win32" else {"transport": "ipc", "ip": str(tmp_path / "k")}
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), **transport)
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(env=on_the_cpu(IPYTHONDIR=str(tmp_path)))
    client = manager.client()

    def execute(code):
        messages = []
        reply = client.execute_interactive(
            code, output_hook=messages.append, stop_on_error=False, timeout=600
        )
        results = [each["content"]["data"] for each in messages if each["msg_type"] == "execute_result"]
        return reply["content"].get("ename") or (results[0] if results else None)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=600)
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@needs_pool
def test_a_budget_spans_the_cells_of_a_real_kernel(cell):
    assert cell(SET_UP) is None
    for _ in range(2):
        assert cell(START)["text/plain"].endswith("on cpu: on>")
    assert cell("step(model)") is None
    assert cell("torch.ones(1 << 30)") == "BudgetError"
    assert cell("with superneurons.budget(): pass") == "RuntimeError"
    assert cell("import asyncio\nawait asyncio.sleep(0)\nstep(model)") is None
    assert cell("run.stop()") is None

    shown = cell("report = run.report()\nreport")
    assert "<polygon" in shown["text/html"]
    assert shown["text/plain"].startswith("peak")
    facts = (
        "step(plain)\n"
        "report.steps, report.peak_bytes <= size, report.offloaded_bytes + report.recomputed_bytes > 0, "
        "all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters()))"
    )
    assert cell(facts)["text/plain"] == "(2, True, True, True)"
