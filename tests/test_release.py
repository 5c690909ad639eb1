"""What needs a browser, a wheel, a notebook kernel or transformer-lens 3.9. `.ci/run` runs these."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from conftest import short_stories
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import mi_emotions as me
from mi_emotions.data.inputs import Story
from mi_emotions.framework.reporting import write_report

pytestmark = pytest.mark.release

ROOT = Path(__file__).parent.parent
AWKWARD = "</script><b>bold</b> $5 and $6 =1+1 😀 naïve &amp; <img src=x onerror=alert(1)>"


def opened(browser, page):
    """The text of each circuitsvis view, once the page has shown no error and asked for nothing."""
    browser.get_log("performance")
    browser.get(page.as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")

    def drawn_views(_):
        views = browser.execute_script("return [...document.querySelectorAll('.view')].map(view => view.innerText)")
        return all(view.strip() for view in views) and views

    views = WebDriverWait(browser, 30).until(drawn_views)
    requests = [
        entry["message"] for entry in browser.get_log("performance") if "Network.requestWillBeSent" in entry["message"]
    ]
    assert not [request for request in requests if re.search(r'"url":"(https?|wss?):', request)]
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    return views


def test_the_report_draws_offline_with_no_error(browser, finished):
    assert len(opened(browser, finished / "report.html")) > 50


def test_awkward_texts_and_labels_are_shown_as_typed(browser, model, tmp_path):
    label = "</script>$5 and $6😀"
    stories = [Story(label, AWKWARD, s.topic) if s.emotion == "sad" else s for s in short_stories()]
    me.circumplex(model, stories=stories).save(tmp_path / "circumplex")
    me.layer_dissociation(
        model, triples=[{"good": AWKWARD, "bad": "<i>No</i>", "neutral": AWKWARD[:30], "domain": label}]
    ).save(tmp_path / "patching")
    views = opened(browser, write_report(tmp_path))
    assert "".join(AWKWARD.split()) in ["".join(view.split()) for view in views]
    assert label in browser.find_element(By.TAG_NAME, "body").text and not browser.find_elements(
        By.CSS_SELECTOR, ".view b, .view img, i"
    )
    assert "&lt;/script&gt;$5 and $6😀</text>" in (tmp_path / "circumplex/cosines.svg").read_text()


def test_the_wheel_runs_outside_the_checkout(folders, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "results", "saes", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True)
    shutil.rmtree(source)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            tmp_path / "site",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    assert {path.name for path in (tmp_path / "site").iterdir() if "dist-info" not in path.name} == {
        "bin",
        "mi_emotions",
    }
    code = "import mi_emotions.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "-c", code, "circumplex", "--model", folders / "qwen2"], env=env, cwd=tmp_path, check=True
    )
    assert (tmp_path / "results/qwen2/report.html").exists()
    assert list(tmp_path.glob("site/mi_emotions/data/shipped/*/probes/reader.safetensors"))


def test_the_tutorial_runs_and_shows_results_inline(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output["data"].get("text/html", "")
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if "data" in output
    ]
    assert sum("CircuitsVis" in html and "<iframe" in html for html in shown) >= 2


def test_the_readmes_python_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(blocks) >= 2
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=ROOT, check=True)
