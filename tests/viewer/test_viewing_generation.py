import copy

import language_models as lm
import pytest
from playwright.sync_api import expect
from viewing import Screen

import layerglass


@pytest.fixture(scope="module")
def report():
    golden = lm.causal()

    def late(part):
        part.values = -part.values if part.values.shape[2] > 9 else part.values

    return layerglass.diff(golden, lm.with_cache_edit(golden, late, layer=0), lm.PROMPT, generate=8)


def test_the_texts_show_where_they_part_and_a_token_leads_to_its_step(show, report, page):
    screen, found = show(report), report.generation
    first = found.first_different_token
    expect(page.locator(".generated dd .first")).to_have_text([found.texts.golden[first], found.texts.suspect[first]])
    expect(page.locator(".generated summary")).to_contain_text(f"differ after {first} tokens")
    bars = page.locator(".token-bars button")
    heights = [bar.locator("i").bounding_box()["height"] for bar in bars.all()]
    assert len(heights) == 8 and max(heights[:3]) < min(heights[3:])
    page.locator(".generated dd button").nth(1).click()
    expect(screen.selected()).to_have_text("step 1")
    bars.nth(3).click()
    expect(screen.selected()).to_have_text(report.culprits[0].node)
    expect(screen.panel).to_contain_text("At decoding step 3")
    bars.nth(7).click()
    expect(page.locator(".generated figcaption")).to_contain_text("Only the outputs of this step were compared")


def test_a_saved_page_has_the_chart_and_texts_stay_text(report, page, tmp_path):
    report.save(tmp_path / "plain.html")
    Screen(page, (tmp_path / "plain.html").as_uri())
    expect(page.locator(".generated")).to_contain_text("The texts were left out")
    expect(page.locator(".token-bars button")).to_have_count(8)
    marked = copy.copy(report.generation.texts.golden)
    report.generation.texts.golden[0] = "<img src=x>"
    report.save(tmp_path / "texts.html", with_texts=True)
    report.generation.texts.golden[:] = marked
    Screen(page, (tmp_path / "texts.html").as_uri())
    expect(page.locator(".generated dd button").first).to_have_text("<img src=x>")
