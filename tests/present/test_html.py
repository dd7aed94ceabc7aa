import re
import shutil
import subprocess
import sys
from math import inf, nan

import numpy as np
import pytest
import torch
from harness import in_fork, run_case
from paths import CASES
from test_loss_chart import curve
from test_plot import colours, decays, is_amber, learns, recorded, rows

import gradwhy
from gradwhy import outputs
from gradwhy.evidence import Mark, Site
from gradwhy.findings import Finding, ParameterStatus, Report
from gradwhy.present import html

HOSTILE = "</style></script><script>window.hit=1</script><img src=x onerror='window.hit=1'>\" {{7*7}}" + "w" * 90
HEALTHY = Report("learning", 1200, [], [ParameterStatus("net.w", "learning"), ParameterStatus("net.b", "frozen")])


def text_of(markup):
    return re.sub(r"<style>.*?</style>|<[^>]*>", "", markup, flags=re.DOTALL).strip()


def report_of(history, **fields):
    return Report("learning", 100, parameters=list(history._parameters.values()), **fields)


def hostile():
    site = Site(HOSTILE, 3, 2, 30, HOSTILE, HOSTILE)
    quoted = f"`{HOSTILE}` {HOSTILE}"
    finding = Finding(HOSTILE, "error", quoted, quoted, site, [HOSTILE], quoted, [Mark(site, quoted)], ["`" + quoted])
    finding.onset, losses = 1, [curve([2.0, 1.0], site=Site(HOSTILE[:70], 3))]
    history = recorded({HOSTILE: ("stuck", decays), "<script>": ("learning", learns)}, copies=np.ones((2, 3)))
    return report_of(history, findings=[finding], notes=[quoted], losses=losses), history


@pytest.fixture(scope="module")
def faulty():
    return run_case(CASES / "torch" / "rounded-code-adamw").report


def test_a_finding_has_its_line_span_and_fix_in_both_forms(faulty):
    (finding,) = faulty.findings
    for markup in (html.page(faulty, None), html.fragment(faulty)):
        assert "<u>torch.round(z * self.levels)</u>" in markup
        assert f"train.py:{finding.site.line}:{finding.site.column + 1}" in markup
        assert "gradwhy: 1 error" in text_of(markup)
        assert html.escape(finding.fix.replace("`", "")) in text_of(markup)


def test_real_training_in_which_a_layer_stops_learning():
    def train():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        with gradwhy.watch(net, keep="*0.weight") as run:
            for step in range(400):
                x = torch.randn(8, 4)
                hidden = net[0](x) if step < 10 else net[0](x).round()
                optimizer.zero_grad()
                (net[1](hidden) - x[:, :1]).square().mean().backward()
                optimizer.step()
        figure = run.history.plot(loss=False)
        seen = colours(figure, [(1, 0, 5), (1, 0, 300), (1, 1, 300)])
        return rows(figure), seen, html.page(run.report._diagnosis, run.history)

    shown, seen, markup = in_fork(train)
    assert shown[0][1].startswith("decay-only by step 1") and shown[1] == ("net.1.weight", "learning")
    assert [is_amber(colour) for colour in seen] == [False, True, False]
    assert markup.count('src="data:image/png') == 2
    assert "<u>net[0](x).round()</u>" in markup
    assert markup.count('data-key="0.01"') == 2
    assert re.search(r"from step 1\d: error\[zero-gradient", markup[: markup.index("<details")])


def test_the_table_has_each_figure_as_it_was_last_measured():
    figures = {1: [2.0, 0.0, inf, 3.0, nan], 2: [nan, nan, nan, 4.0, nan]}
    cells = html._last_figures(recorded({"w": ("learning", figures.get)}, steps=figures)["w"])
    assert [cell.text for cell in cells] == ["2.00e+00", "0", "not finite", "4.00e+00", "\N{EN DASH}"]


def test_a_healthy_fragment_is_one_line():
    frozen = Finding("frozen", "note", "half of the model is frozen", "", None)
    report = Report("learning", 1200, [frozen], HEALTHY.parameters)
    assert text_of(html.fragment(report)) == "gradwhy: learning 1 of 2 parameters learned in 1,200 steps · 1 frozen"


def test_no_training_gives_its_reasons():
    report = Report("no-training-seen", 0, notes=["`backward` never ran"])
    assert text_of(html.fragment(report)).split("\n")[0] == "gradwhy: no-training-seen"
    assert "<code>backward</code> never ran" in html.page(report, recorded({}, steps=()))


def test_the_fragment_cannot_reach_the_notebook():
    markup = html.fragment(hostile()[0])
    assert "<script" not in markup and "<img" not in markup
    (style,) = re.findall(r"<style>(.*?)</style>", markup, re.DOTALL)
    selectors = [selector.strip() for rule in re.findall(r"([^{}]+){", style) for selector in rule.split(",")]
    assert selectors and all(selector.split()[0] == ".gradwhy" for selector in selectors)


def test_the_fragment_needs_no_matplotlib():
    code = (
        "import sys; from gradwhy.findings import Report; from gradwhy.present import html;"
        "html.fragment(Report('learning', 1)); print('matplotlib' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_page_is_known_as_ours_and_can_be_written(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(html.page(Report("learning", 1, notes=["bad \udcff name"]), None), encoding="utf-8")
    assert b'<meta name="generator" content="gradwhy">' in path.read_bytes()[:400]
    assert outputs.IS_OURS["html"](path)


def test_the_plotted_tracks_include_the_one_that_is_stuck():
    history = recorded({f"p{i}": ("stuck" if i == 8 else "learning", learns) for i in range(9)})
    assert [track.name for track in html._choose(list(history.values()))] == ["p8", "p0", "p1", "p2"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test if it asks for anything or logs an error."""
    tab = browser.new_page(offline=True)
    path = tmp_path / "report.html"
    requests, errors = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.append(message.text))

    def open_page(markup):
        path.write_text(markup, encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    yield open_page
    tab.close()
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
    assert not errors


def names(tab):
    return tab.locator("td:first-child").all_text_contents()


@pytest.mark.slow
def test_hostile_text_stays_text_and_fits_a_phone(visit):
    tab = visit(html.page(*hostile()))
    assert names(tab) == [HOSTILE, "<script>"]
    assert tab.locator(".gw-source").all_text_contents() == [HOSTILE] * 2
    assert HOSTILE in tab.text_content("#loss li:last-child")
    assert tab.evaluate("[window.hit, document.scripts.length]") == [None, 1]
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    tab.set_viewport_size({"width": 375, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.slow
@pytest.mark.parametrize("width", [320, 1200])
def test_the_chart_stretches_and_its_text_does_not(visit, width):
    late = Finding("graph-cut", "error", "", "", None, onset=50)
    tab = visit(html.page(Report("problems", 101, [late], losses=[curve(np.linspace(2e-5, 1e-5, 101))]), None))
    tab.set_viewport_size({"width": width, "height": 700})
    boxes = "all => all.map(each => each.getBoundingClientRect().toJSON())"
    for text in tab.eval_on_selector_all("#loss text", boxes):
        assert text["height"] >= 11 and 0 <= text["left"] < text["right"] <= width
    path, onset = (tab.eval_on_selector_all(f"#loss {part}", boxes)[0] for part in ("path", ".onset"))
    assert path["width"] > 0.4 * width
    assert path["x"] + path["width"] / 2 == pytest.approx(onset["x"] + onset["width"] / 2, abs=1)


@pytest.mark.slow
def test_the_policy_refuses_a_request(browser, tmp_path):
    path = tmp_path / "report.html"
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>')
    markup = html.page(HEALTHY, None).replace("</main>", '<img src="dot.svg"></main>')
    tab = browser.new_page()
    for policy, width in [("Content-Security-Policy", 0), ("none", 1)]:
        path.write_text(markup.replace("Content-Security-Policy", policy), encoding="utf-8")
        tab.goto(path.as_uri())
        assert tab.evaluate("document.images[0].naturalWidth") == width


@pytest.mark.slow
def test_the_table_sorts_and_filters(visit):
    norms = {"net.10.w": 9e-3, "net.9.w": nan, "net.2.w": inf, "head.w": 0.0, "head.b": 1e-10}
    history = recorded({n: ("learning" if v else "stuck", lambda _, v=v: [v] * 5) for n, v in norms.items()})
    tab = visit(html.page(report_of(history), history))

    def sort(column):
        tab.get_by_role("button", name=column).click()
        return names(tab)

    assert sort("gradient norm") == ["head.w", "head.b", "net.10.w", "net.2.w", "net.9.w"]
    assert sort("gradient norm") == ["net.2.w", "net.10.w", "head.b", "head.w", "net.9.w"]
    assert sort("gradient norm") == list(norms)
    assert sort("status")[0] == "head.w"
    assert sort("name") == ["head.b", "head.w", "net.2.w", "net.9.w", "net.10.w"]
    tab.fill("#name", "HEAD")
    assert names(tab) == ["head.b", "head.w"]
    tab.select_option("#status", "stuck")
    assert names(tab) == ["head.w"] and tab.text_content("#shown") == "1 of 5"


@pytest.mark.slow
def test_5000_rows(visit):
    history = recorded({f"net.{i}.w": ("learning", lambda _, i=i: [5000.0 - i] * 5) for i in range(5000)})
    tab = visit(html.page(report_of(history), history))
    tab.locator("th", has_text="drift").click()
    assert names(tab) == list(history)[::-1][:600]
    tab.fill("#name", ".7.")
    assert names(tab) == ["net.7.w"]
    tab.fill("#name", "")
    tab.click("text=show all 5,000")
    assert names(tab) == list(history)[::-1]


@pytest.mark.slow
def test_the_page_follows_the_dark_theme(visit, faulty):
    tab = visit(html.page(faulty, None))
    for scheme, is_dark in [("light", False), ("dark", True)]:
        tab.emulate_media(color_scheme=scheme)
        style = tab.evaluate(
            "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
        )
        ink, paper = (int(re.findall(r"\d+", colour)[1]) for colour in style)
        assert (ink - paper if is_dark else paper - ink) > 150
