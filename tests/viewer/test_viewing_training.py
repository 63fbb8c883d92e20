import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from viewing import Screen

import layerglass


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    for name, pieces in (("golden", 1), ("suspect", 2)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, (0.9 if name == "golden" else 0.5, 0.999))
        with layerglass.capture(model, folder / name, "module") as recording:
            for batch in torch.randn(4, 6, 8):
                optimizer.zero_grad()
                for piece in batch.chunk(pieces):
                    (model(piece).square().mean() / pieces).backward()
                optimizer.step()
                recording.step()
    return layerglass.diff(folder / "golden", folder / "suspect")


def test_the_stages_show_where_the_runs_part_and_lead_to_their_step(show, report, page):
    screen = show(report)
    expect(screen.panel).to_contain_text("The runs first differ in step 1, at the stage “Optimizer”.")
    expect(screen.panel).to_contain_text("beta1 0.5, where the golden's has 0.9")
    rows = page.locator(".stages tbody tr")
    expect(rows).to_have_text(["0✓✓✓✓✓✓✓", "1✓✓✓✓✓✓✕", "2↓✓↓↓↓✓↓", "3↓✓↓↓↓✓↓"])
    expect(rows.nth(1)).to_have_attribute("aria-current", "true")
    rows.nth(3).get_by_role("button").click()
    expect(rows.nth(3)).to_have_attribute("aria-current", "true")


def test_a_saved_report_keeps_its_stages(report, page, tmp_path):
    report.save(tmp_path / "report.html")
    Screen(page, (tmp_path / "report.html").as_uri())
    expect(page.locator(".stages td[data-status=fault]")).to_have_count(1)
    report.save(tmp_path / "report.json")
    assert str(layerglass.Report.load(tmp_path / "report.json")) == str(report)
    report.save(tmp_path / "report.vis.db")
    assert layerglass.diff(tmp_path / "report.vis.db").culprits[0].stage == "optimizer"
