"""The loop of train, correct, train again and compare, with the report in headless Chromium."""

import csv
import shutil
from pathlib import Path

import pytest

from tests import deadlines
from tests.results.conftest import DEFECT, GOOD, finetune_parts
from tests.support import needs_keras_3

pytestmark = [
    pytest.mark.slow,
    needs_keras_3,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium-driver"),
]


@pytest.fixture
def browser(cli):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.add_experimental_option("prefs", {"download.default_directory": str(Path.cwd())})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {Path(row["path"]).name: row for row in csv.DictReader(file)}


def test_labels_are_corrected_saved_and_trained_on(factory, browser, cli):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.wait import WebDriverWait

    def open_first_of(heading):
        card = browser.find_element("xpath", f"//h2[.='{heading}']/following::button[1]")
        browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", card)
        card.click()
        return card, Path(browser.find_element("css selector", ".path").text).name

    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()

    browser.get((factory.path / "report.html").as_uri())
    _, mistake = open_first_of("Worst mistakes")
    assert browser.find_element("css selector", ".heat").get_property("naturalWidth") > 0
    press("a", "u", Keys.ESCAPE)
    card, suspect = open_first_of("Suspect labels")
    before = table(factory.path / "predictions.csv")
    corrected = before[suspect]["predicted"]
    press("1" if corrected == DEFECT else "2", Keys.ESCAPE)
    assert f"Now: {DEFECT if corrected == DEFECT else GOOD}" in card.text
    _, offered = open_first_of("Worth labelling")
    browser.find_elements("css selector", ".choices label")[1].click()
    press(Keys.ESCAPE)
    assert browser.find_element("id", "changes").text == "2 changed"
    browser.find_element("id", "save").click()
    WebDriverWait(browser, deadlines.SECONDS, 0.1).until(
        lambda _: Path("corrected-labels.csv").exists()
    )
    assert browser.title.endswith("parts")
    assert browser.get_log("browser") == []

    saved = table("corrected-labels.csv")
    changed = {
        x: row["label"]
        for x, row in saved.items()
        if row["label"] != before.get(x, {}).get("label")
    }
    assert changed == {suspect: corrected, offered: f"'{GOOD}"}
    assert saved[mistake]["split"] == "val"
    again = finetune_parts(factory.path.parent / "parts", "again", labels="corrected-labels.csv")
    assert again.classes == factory.classes
    assert table("again/predictions.csv")[suspect]["label"] == corrected
    compared = factory.compare(again)
    assert compared["examples"] == factory.summary["validation_examples"]
    assert compared["scores"] == [x.summary["validation_accuracy"] for x in (factory, again)]
    assert "may be luck" in cli.ok("compare", factory.path, "again").out
