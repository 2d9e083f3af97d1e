"""report.html of real results, in headless Chromium. Screenshots go to build/screenshots."""

import itertools
import json
import math
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.emulator.models import SHAPES
from tests.project import QUIET, ROOT, Project, cpu_environment

MARKUP = "</pre><img src=x onerror=console.error(1)><script>console.error(2)</script>"
TOKEN = "hf_" + "a1" * 17


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", cpu_environment())


def opened(browser, path, name):
    """The page's text, by section."""
    page, noise, url = browser.new_page(viewport={"width": 940, "height": 800}), [], path.as_uri()
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", lambda error: noise.append(str(error)))
    page.on("request", lambda request: request.url == url or noise.append(request.url))
    page.goto(url)
    page.screenshot(path=ROOT / "build/screenshots" / f"{name}.png", full_page=True)
    assert noise == []
    assert page.locator("script, img").count() == 0
    assert all(heading.bounding_box()["height"] < 40 for heading in page.locator("thead").all())  # one line
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert TOKEN not in path.read_text()
    return page


def test_a_vetted_result(project, browser):
    settings = (
        f"max_length: 64\neval_share: 0.01\nmax_steps: 3\nreport_to: none\noutput_dir: output\nhub_token: {TOKEN}\n"
    )
    project.write("job.yaml", f"{settings}per_device_train_batch_size: 8  # {MARKUP}\neval_strategy: steps\n")
    # Checkpointing alone would fit too, and the clock would decide whether the marked line changes.
    options = "--memory-limit 30MiB --pin checkpointing=off"
    result = project.autofit(f"tune {options} -- python train.py --config job.yaml").result
    page = opened(browser, project.path / "result/report.html", "vetted")
    assert page.inner_text("h1") == "Vetted"
    assert (
        f"+ per_device_train_batch_size: {result['knobs']['micro_batch']}  # {MARKUP}"
        in page.locator(".added").all_inner_texts()
    )
    assert [title.split(" measured")[0].split(" on one")[0] for title in page.locator("h2").all_inner_texts()] == [
        "What changes",
        "Speed against memory",
        "Where the memory goes",
        "Memory over time",
        "The data's lengths after the job's own cutoff",
        "Why the others lost",
        "What was checked",
    ]
    configs = {json.dumps(outcome["candidate"]) for outcome in project.outcomes()}
    assert (page.locator("circle").count(), page.locator("circle.chosen").count()) == (len(configs), 1)
    # Each point has a number that covers no other, and the key says which config that is.
    numbers = page.locator("text.number")
    assert numbers.all_text_contents() == [str(number + 1) for number in range(len(configs))]
    places = [(float(each.get_attribute("x")), float(each.get_attribute("y"))) for each in numbers.all()]
    assert all(math.dist(*pair) > 14 for pair in itertools.combinations(places, 2))
    key = page.locator("#configs li").all_inner_texts()
    assert len(key) == len(configs) and page.locator("circle.chosen title").text_content() in key[0]
    chosen, limit = page.get_attribute("circle.chosen", "cx"), page.get_attribute("line.limit", "x1")
    assert float(chosen) < float(limit) < float(page.get_attribute("circle.given", "cx"))
    assert {"load", "step", "eval", "save"} == set(page.locator("rect.phase title").all_text_contents())
    assert len(page.get_attribute(".curve", "points").split()) > 100
    assert page.locator(".yes").count() == len(result["checked"])
    # A CPU has no peak to be held against, and no GPU-hours.
    assert (result["mfu"], result["projected_gpu_hours"], 0 < result["data_wait_share"] < 1) == (None, None, True)
    assert {"MFU", "GPU-hours", "data wait"} & set(page.locator("th").all_inner_texts()) == {"data wait"}


def test_a_proposal(project, browser):
    job = f"tiny.py {QUIET} --max_steps 2 --per_device_train_batch_size 1 --max_length 512 --usual_length 60 --tail 0.8"
    ran = project.autofit(
        f"tune --memory-limit 4MiB --pin checkpointing=off -- python {job} --hf_token {TOKEN}", expect=3
    )
    page, cutoff = (
        opened(browser, project.path / "result/report.html", "proposal"),
        ran.result["proposals"][0]["knobs"]["cutoff"],
    )
    assert page.inner_text("h1").startswith("Nothing allowed fits")
    assert f"--pin cutoff={cutoff}" in page.locator(".hint").first.inner_text()
    assert f"+ --max_length {cutoff}" in page.locator(".added").all_inner_texts()
    assert page.locator("rect.cut").count() > 0


def test_a_failed_job(project, browser):
    project.write("broken.py", f"import accelerate\nraise KeyError({MARKUP!r})")
    project.autofit("tune -- python broken.py", expect=4)
    page = opened(browser, project.path / "result/report.html", "failed")
    assert page.inner_text("h1").startswith("The job fails as given")
    assert f"KeyError: '{MARKUP}'" in page.inner_text("#error")
    assert page.locator(".yes").count() == 0


def test_a_plan(project, browser):
    project.write("<b>/config.json", json.dumps({**SHAPES["mistral-7b"], "torch_dtype": "bfloat16"}))
    plan = project.autofit("plan --model <b> --gpus 4x48GiB --mixed-precision bf16 --nodes 1,3").result
    page = opened(browser, project.path / "result/report.html", "plan")
    assert page.inner_text("h1").startswith("Predicted: it does not fit")
    assert page.locator("circle").count() == len(plan["options"]) + 1
    assert page.inner_text("header p").startswith("<b> ")
    one, three = (row.locator("td").all_inner_texts() for row in page.locator("#nodes tbody tr").all())
    assert one[:2] == ["1", "4"] and float(one[3]) == pytest.approx(plan["by_nodes"]["rows"][0]["gpu_hours"], rel=0.01)
    assert three[-1].startswith("12 GPUs cannot divide the global batch of 4")
