"""Tests of the HTML report in the system's Chromium. They share one browser, and a tab for each capture."""

import shutil
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests import packets as p
from tests.commands import PACKET_LOSS_PCAP, SAMPLES
from tests.graphs import http_captures as h
from tests.report.html_pages import render_html

MARKUP_NAME = "<img src=x onerror=alert(1)><!-- packed documents -->{{ 7 }}&amp;.pcap"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
SEQUENCE_PLOT, RTT_PLOT, WINDOW_PLOT = 1, 3, 4
# Scrolls to a plot, and returns the viewport position of the first point of its last trace with a symbol.
LOCATE_MARK_SCRIPT = """([index, symbol]) => {
    const plot = document.querySelectorAll(".plot")[index];
    plot.scrollIntoView({ block: "center" });
    const hasSymbol = (node) => node.__data__[0].trace.marker?.symbol === symbol;
    const trace = [...plot.querySelectorAll(".trace")].findLast(hasSymbol);
    const { x, y, width, height } = trace.querySelector(".point").getBoundingClientRect();
    return [x + width / 2, y + height / 2];
}"""


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """A function that opens a page. Any other request, dialog or console message fails the module."""
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("no Chromium is installed")
    directory, page_ids, errors = tmp_path_factory.mktemp("pages"), count(), []

    def open_tab(html):
        (path := directory / f"{next(page_ids)}.html").write_text(html, encoding="utf-8")
        tab = browser.new_page(viewport=DESKTOP)
        tab.on("request", lambda request: request.url.startswith(path.as_uri()) or errors.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda error: errors.append(str(error)))
        tab.goto(path.as_uri())
        wait_for_render(tab)
        assert not errors
        return tab

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield open_tab
    assert not errors


@pytest.fixture(scope="module")
def loss_page(open_page):
    return open_page(render_html(PACKET_LOSS_PCAP.read_bytes(), MARKUP_NAME))


@pytest.fixture(scope="module")
def requests_page(open_page):
    return open_page(render_html(h.build_requests(*[0.01] * 20, 2, *[0.01] * 59)))


@pytest.fixture
def loss_tab(loss_page):
    return reset_tab(loss_page)


@pytest.fixture
def requests_tab(requests_page):
    return reset_tab(requests_page)


def reset_tab(tab):
    tab.set_viewport_size(DESKTOP)
    tab.evaluate("location.hash = ''")
    wait_for_render(tab)
    return tab


def wait_for_render(tab):
    tab.wait_for_function("() => document.body.dataset.fragment === location.hash")


def click_and_wait(tab, selector):
    tab.locator(selector).first.click()
    wait_for_render(tab)


def get_state(tab):
    return dict(parse_qsl(urlsplit(tab.evaluate("location.href")).fragment))


def get_periods(tab):
    return tab.evaluate("[...document.querySelectorAll('.plot')].map((plot) => plot.layout.xaxis.range)")


def get_listed_streams(tab):
    return tab.locator("#rows td:first-child").all_inner_texts()


def get_view(tab):
    return tab.inner_text("#diagnosis"), get_periods(tab), get_listed_streams(tab), tab.input_value("#filter")


def hover_mark(tab, plot_index, symbol):
    tab.mouse.move(*tab.evaluate(LOCATE_MARK_SCRIPT, [plot_index, symbol]))
    return tab.inner_text("#tooltip")


def test_markup_in_file_name_stays_text(loss_tab):
    assert loss_tab.inner_text("h1") == MARKUP_NAME
    assert loss_tab.title().startswith(MARKUP_NAME)
    assert loss_tab.locator("img").count() == 0


def test_dragging_zooms_all_graphs_and_panning_stops_at_the_end(loss_tab):
    start, end = get_periods(loss_tab)[0]
    area = loss_tab.locator(".plot .nsewdrag").nth(RTT_PLOT)
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    loss_tab.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 40)
    loss_tab.mouse.down()
    loss_tab.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 40, steps=3)
    loss_tab.mouse.up()
    loss_tab.wait_for_url("**/*from=*")
    wait_for_render(loss_tab)
    expected = [start + fraction * (end - start) for fraction in (0.5, 0.9)]
    assert get_periods(loss_tab) == [pytest.approx(expected, abs=0.05)] * 5
    click_and_wait(loss_tab, "#pan-right")
    assert get_periods(loss_tab)[0][1] == pytest.approx(end)


def test_evidence_link_shows_the_frame_with_a_time_axis_and_its_sequence_number(loss_tab):
    click_and_wait(loss_tab, "#diagnosis a:text-is('frame 64')")
    loss_tab.wait_for_function("() => document.activeElement.id === 'viewer'")
    tick = loss_tab.locator(".plot").nth(SEQUENCE_PLOT).locator(".xtick").first.bounding_box()
    assert 0 < tick["y"] < DESKTOP["height"] - tick["height"]
    name, frame, value = hover_mark(loss_tab, SEQUENCE_PLOT, "triangle-down").splitlines()
    assert (name, frame.partition(",")[0], value) == ("fast retransmit", "frame 64", "sequence number 21,721")


def test_zero_window_mark_is_named_although_lines_run_through_it(open_page):
    tab = open_page(render_html((SAMPLES / "receiver_application.pcap.gz").read_bytes()))
    for plot_index in (SEQUENCE_PLOT, WINDOW_PLOT):
        assert hover_mark(tab, plot_index, "x-thin-open").startswith("zero window\n")


def test_hidden_series_outlasts_a_zoom_and_reset_clears_the_selected_loss(loss_tab):
    click_and_wait(loss_tab, "figcaption button[value='acknowledged']")
    loss_tab.select_option("#losses", index=2)
    wait_for_render(loss_tab)
    plot = loss_tab.locator(".plot").nth(SEQUENCE_PLOT)
    assert plot.evaluate("(plot) => plot.layout.shapes[0].label.text") == "frame 103"
    assert "#009E73" not in plot.evaluate("(plot) => plot.data.map((trace) => trace.line.color)")
    click_and_wait(loss_tab, "#reset-zoom")
    assert loss_tab.input_value("#losses") == ""


def test_term_is_explained_on_focus(loss_tab):
    loss_tab.locator("#diagnosis .term:text-is('RTT')").focus()
    assert loss_tab.inner_text("#tooltip").startswith("Round-trip time")


def test_dark_scheme_recolours_the_page_and_the_graphs(loss_tab):
    loss_tab.emulate_media(color_scheme="dark")
    loss_tab.wait_for_function("() => document.querySelector('.plot').layout.font.color === '#e6e6e6'")
    assert loss_tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 28)"
    loss_tab.emulate_media(color_scheme="light")


@pytest.mark.parametrize("fixture_name", ["loss_tab", "requests_tab"])
def test_page_fits_a_390_px_screen(request, fixture_name):
    tab = request.getfixturevalue(fixture_name)
    tab.set_viewport_size(PHONE)
    tab.wait_for_function(f"() => document.documentElement.scrollWidth === {PHONE['width']}")
    for selector in (".plot .nsewdrag", ".track"):
        assert 270 < tab.locator(selector).last.bounding_box()["width"] < PHONE["width"]


def test_reload_and_back_restore_flow_zoom_sort_and_filter(requests_tab):
    tab = requests_tab
    tab.fill("#filter", ":4002")
    click_and_wait(tab, "th button:text-is('Stream')")
    click_and_wait(tab, "th button:text-is('Stream')")
    click_and_wait(tab, "#rows button:text-is('23')")
    whole_flow = get_view(tab)
    click_and_wait(tab, "#zoom-in")
    zoomed = get_view(tab)
    assert zoomed[1] != whole_flow[1]
    assert (zoomed[0].partition(":")[0], zoomed[2][:2]) == ("Stream 23", ["29", "28"])
    tab.reload()
    wait_for_render(tab)
    assert get_view(tab) == zoomed
    tab.go_back()
    wait_for_render(tab)
    assert get_view(tab) == whole_flow


def test_tab_order_follows_the_page_and_passes_through_the_table(requests_tab):
    tab, sections = requests_tab, []
    tab.locator("#conclusions :is(summary, .term)").first.focus()
    while not sections or sections[-1] != "terms":
        sections.append(
            tab.evaluate("document.activeElement.closest('section, #rows, #diagnosis, #toolbar, #graphs, #terms').id")
        )
        tab.keyboard.press("Tab")
    order = [section for section in dict.fromkeys(sections) if section != "diagnosis"]  # which may have no link
    assert order == ["conclusions", "timeline", "flows", "rows", "toolbar", "graphs", "terms"]
    assert sections.count("rows") == 10


def test_enter_selects_a_row_and_keeps_the_focus(requests_tab):
    stream = get_listed_streams(requests_tab)[2]
    requests_tab.locator("#rows button").nth(2).press("Enter")
    wait_for_render(requests_tab)
    assert requests_tab.inner_text("#diagnosis").startswith(f"Stream {stream}:")
    assert requests_tab.evaluate("document.activeElement.textContent") == stream


@pytest.mark.parametrize("text", ["5", "tcp.stream == 5", "ip.addr==10.0.0.1 && tcp.port==40005"])
def test_filter_selects_one_stream_and_its_diagnosis(requests_tab, text):
    requests_tab.fill("#filter", text)
    wait_for_render(requests_tab)
    assert get_listed_streams(requests_tab) == ["5"]
    assert requests_tab.inner_text("#diagnosis").startswith("Stream 5:")


def test_filter_without_a_match_removes_the_diagnosis(requests_tab):
    requests_tab.fill("#filter", "nothing")
    wait_for_render(requests_tab)
    assert (requests_tab.inner_text("#diagnosis"), requests_tab.is_visible("#viewer")) == ("", False)


def test_flow_without_graphs_has_a_diagnosis(requests_tab):
    requests_tab.evaluate("location.hash = 'page=7'")
    wait_for_render(requests_tab)
    click_and_wait(requests_tab, "#rows tr:last-child")
    assert requests_tab.inner_text("#diagnosis h3")
    assert f"--stream {get_listed_streams(requests_tab)[-1]} --html" in requests_tab.inner_text("#diagnosis")


def test_conclusion_leads_to_its_packets_and_their_graphs(requests_tab):
    requests_tab.click("#conclusions summary")
    frame = requests_tab.locator(".cited a").first.inner_text()
    click_and_wait(requests_tab, ".cited a")
    assert get_state(requests_tab)["frame"] == frame
    assert requests_tab.inner_text("#flow-name").startswith("stream 20,")


def test_invalid_fragment_shows_the_default_view(loss_tab):
    expected = get_view(loss_tab)
    loss_tab.evaluate("location.hash = 'flow=x&from=9&to=1&low=NaN&sort=__proto__&page=-3&frame=<b>&at=1'")
    wait_for_render(loss_tab)
    assert get_view(loss_tab) == expected


def test_page_renders_without_connections(open_page):
    frame = p.build_frame(p.build_ethernet(p.build_ip(p.build_udp(b"hello", dport=53))))
    assert open_page(render_html(p.build_pcap([frame]))).inner_text("#count") == "No flow to show."
