"""The report in headless Chromium."""

import shutil

import pytest
from datasets import Dataset
from playwright.sync_api import sync_playwright

from maxent_grpo.report.report import write_report
from tests.report.run_folders import HOSTILE, write_run, write_table
from tests.support import make_trainer, sampled, tiny_model, tiny_tokenizer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, "--disable-sync", "--no-first-run"])


@pytest.fixture
def open_report(browser):
    """Opens a file, and afterwards checks that it logged no error, asked for nothing and made no markup of text."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(120_000)
    complaints, requests = [], []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_file(path):
        page.goto(path.as_uri())
        page.wait_for_selector("body.drawn")
        return page

    yield open_file
    assert complaints == []
    assert requests == [page.url]
    assert page.locator("img, .chart a[target]").count() == 0
    assert page.evaluate("window.pwned") is None
    assert page.locator(".chart:has(.scatterlayer .trace)").count() == page.locator(".chart").count() > 0
    page.close()


def test_the_report_of_a_real_run_shows_a_hostile_completion_as_text(open_report, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([HOSTILE])
    model = tiny_model(vocab_size=len(tokenizer))
    data = sampled() | {"processing_class": tokenizer, "eval_dataset": Dataset.from_dict({"prompt": list("abcdef")})}
    options = {"objective": "maxent_listwise", "beta": 0.04, "max_steps": 3, "max_completion_length": 4}
    options |= {"generation_kwargs": {"sequence_bias": [[[len(tokenizer) - 1], 4.0]]}, "learning_rate": 0.01}
    trainer = make_trainer(tmp_path, model, data, rich_log_completions=True, eval_on_start=True, **options)
    trainer.train()
    trainer.evaluate()
    page = open_report(write_report([tmp_path]))

    assert "Paired on 6 evaluation prompts" in page.locator("#verdict").inner_text()
    titles = " ".join(page.locator("figcaption").all_inner_texts())
    assert all(word in titles for word in ("pass@k", "Reward", "Entropy", "KL", "length", "Jaccard", "β", "τ"))
    assert page.locator(".group thead").first.inner_text().split() == ["completion", "reward", "q", "weight", "share"]
    assert HOSTILE in page.locator("#group-list").inner_text()


def test_names_and_options_stay_text_and_the_browser_of_groups_answers(open_report, tmp_path):
    name = '<b onmouseover="window.pwned=1">&lt;'
    first = write_run(tmp_path / "plain", before=[1] * 8, after=[4] * 8, system_prompt="Be brief.")
    second = write_run(tmp_path / name, before=[1] * 8, after=[6] * 8, system_prompt=HOSTILE)
    write_table(second, 10, "an early answer")
    write_table(second, 20, HOSTILE)
    page = open_report(write_report([first, second]))

    assert HOSTILE in page.locator("#options").inner_text()
    assert f"{name}, step 30" in page.locator(".legendtext").all_text_contents()
    page.select_option("#run", index=1)
    cells = page.locator(".group tbody tr").first.locator("td").all_inner_texts()
    assert cells == [HOSTILE, "1", "0.75", "0.5", "25%"]
    page.select_option("#batch", label="10 (training)")
    page.fill("#filter", "prompt 1")
    assert page.locator("#shown").inner_text() == "1 of 2 groups"
    assert "an early answer" in page.locator(".group").inner_text()
