"""What is on screen survives a reload, Back, a shared link and a new run."""

import pytest
from dashboards import chart, drag, names, settles, span, visit, write_run
from playwright.sync_api import expect


@pytest.fixture
def runs(tmp_path):
    """Two families, with settings and metrics of their own."""
    for at in range(4):
        write_run(tmp_path / f"cnn-{at}", {"width": 8 << at}, loss=range(60 + at, 10, -1), accuracy=[0.5 + at / 10])
        write_run(tmp_path / f"gpt-{at}", {"heads": 1 + at}, loss=range(90, at, -1), perplexity=[9 - at])
    return tmp_path


def test_a_link_to_a_filtered_comparison_shows_the_same_runs_and_zoom(page, new_page, serve, runs):
    visit(page, serve(runs))
    page.get_by_label("Search runs").fill("cnn")
    page.get_by_role("button", name="width", exact=True).dblclick()
    page.get_by_role("link", name="Compare").first.click()
    drag(page, chart(page, "loss").locator(".chart-pointer"), (0.3, 0.5), (0.6, 0.5))
    page.get_by_role("button", name="Log scale").click()
    zoomed = span(chart(page, "loss"))
    assert 1 < zoomed[0] < zoomed[1] < 40
    other = new_page()
    other.goto(page.url)
    expect(chart(other, "loss").locator("figcaption span")).to_have_text(["cnn-3", "cnn-2", "cnn-1", "cnn-0"])
    assert span(chart(other, "loss")) == zoomed
    expect(other.get_by_role("button", name="Log scale")).to_have_attribute("aria-pressed", "true")
    other.get_by_role("link", name="All runs").click()
    other.get_by_label("Choose cnn-1").check()
    other.reload()
    expect(names(other)).to_have_text(["cnn-3", "cnn-2", "cnn-1", "cnn-0"])
    expect(other.get_by_label("Choose cnn-1")).to_be_checked()


def test_a_long_turn_of_the_wheel_reaches_the_address(page, serve, runs):
    visit(page, serve(runs), "run=gpt-0&tab=plots&find=loss&zoom=40,50")
    chart(page, "loss").locator(".chart-pointer").evaluate("""async (canvas) => {
        for (let turn = 0; turn < 250; turn++) {
            canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 4, shiftKey: true, bubbles: true }));
            await new Promise((resolve) => setTimeout(resolve));
        }
    }""")
    expected = span(chart(page, "loss"))
    assert expected == pytest.approx([52.5, 62.5])
    settles(page, lambda: "zoom=52." in page.url, True)
    page.reload()
    assert span(chart(page, "loss")) == expected


def test_a_range_stays_on_back_on_a_reload_and_when_a_run_appears(page, serve, runs):
    visit(page, serve(runs), "view=lineage&search=cnn")
    drag(page, page.locator('[data-column="config.width"] .grip'), (0.5, 0.01), (0.5, 0.68))
    for leave_and_return in (lambda: (names(page).first.get_by_role("link").click(), page.go_back()), page.reload):
        expect(names(page)).to_have_text(["cnn-2", "cnn-3"])
        leave_and_return()
    for name, width in (("cnn-huge", 4096), ("cnn-like", 48)):
        write_run(runs / name, {"width": width}, loss=[2, 1], accuracy=[0.5])
    expect(page.get_by_text("3 of 6 runs")).to_be_visible()
    expect(names(page)).to_have_text(["cnn-2", "cnn-3", "cnn-like"])
    expect(page.locator(".brush")).to_have_count(1)


def test_columns_and_axes_follow_the_filter(page, serve, runs):
    visit(page, serve(runs), "search=gpt")
    expect(page.locator("thead th.figure > button:last-child")).to_have_text(["loss", "perplexity", "heads", "Step"])
    page.get_by_role("link", name="Lineage").click()
    axes = page.locator(".upright .name title")
    expect(axes).to_have_text(["heads", "perplexity", "loss"])
    page.get_by_label("Search runs").fill("cnn")
    expect(axes).to_have_text(["width", "accuracy", "loss"])


def test_epochs_blank_no_chart_on_a_screen_that_cannot_choose_them(page, serve, runs):
    visit(page, serve(runs), "run=cnn-0&tab=plots")
    page.get_by_role("button", name="Epoch").click()
    page.get_by_label("Next run").click()
    page.reload()
    expect(chart(page, "loss")).to_contain_text("No epochs were logged")
    page.get_by_role("link", name="Findings").click()
    expect(chart(page, "loss")).to_have_attribute("data-span", "1 51")
    page.get_by_role("link", name="All runs").click()
    expect(chart(page, "loss")).to_have_attribute("data-span", "1 90")


def test_an_address_that_makes_no_sense_shows_the_usual_view(page, serve, runs):
    viewer = serve(runs)
    for ranges in ("null", "{", '{"config.width":[{}],"config.gone":[1,2]}'):
        visit(page, viewer, f"view=lineage&only=x&sort=-__proto__&ranges={ranges}")
        expect(names(page)).to_have_count(8)
    visit(page, viewer, "zoom=9,x&axis=epoch&runs=%25,gone")
    expect(chart(page, "loss")).to_have_attribute("data-span", "1 90")
