"""Benchmarks of the web app, in Chromium and under concurrent load."""

import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from gradio_client import Client, handle_file
from playwright.sync_api import Page, ViewportSize

import covidapp
from benchmarks import inputs
from benchmarks.timing import COVIDAPP_COMMAND, BenchmarkContext, Timing, measure_median_seconds, sample_memory
from covidapp.export import table
from covidapp.export.cohort_page import write_cohort_page
from tests.support.app import launch_chromium, run_app
from tests.support.browser import open_example, open_tab, paint_stroke, upload_files, wait_for_connection, wait_for_view

VIEWPORT: ViewportSize = {"width": 1280, "height": 800}
CLASS_SIZE = 25
# Timed inside the page, because Playwright's polling interval is longer than the times measured.
_UPLOAD_TIMER_SCRIPT = """selectors => { window.elapsedMs = {};
  document.addEventListener("change", () => window.startMs = performance.now(), {capture: true, once: true});
  // Gradio updates elements in place, so a new result is recognized by its content.
  const getContent = element => element?.checkVisibility() && (element.src ?? element.textContent);
  const previous = new Set(selectors.map(selector => getContent(document.querySelector(selector))));
  (function poll() {
    for (const selector of selectors) {
      const element = document.querySelector(selector);
      if (window.startMs && getContent(element) && !previous.has(getContent(element)) && element.complete !== false)
        elapsedMs[selector] ??= performance.now() - startMs;
    }
    if (Object.keys(elapsedMs).length < selectors.length) requestAnimationFrame(poll);
  })(); }"""
# Each step waits until its slice is drawn with its masks.
_SCROLL_TIMER_SCRIPT = """async () => {
  const canvas = document.querySelector(".plane.large canvas");
  const sliceCount = Number(document.querySelector("#slice").max);
  const waitUntilDrawn = number => new Promise(resolve => (function poll() {
    const isDrawn = canvas.ariaLabel.startsWith(`Slice ${number} `) && canvas.ariaBusy === "false";
    isDrawn ? resolve() : requestAnimationFrame(() => queueMicrotask(poll));
  })());
  const press = key => canvas.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
  const startMs = performance.now();
  press("Home");
  for (let number = 1; number <= sliceCount; number++, press("ArrowDown")) await waitUntilDrawn(number);
  return (performance.now() - startMs) / sliceCount; }"""
_STROKE_TIMER_SCRIPT = """() => { window.latencyMs = new Promise(resolve =>
  document.addEventListener("pointerup", () => {
  const startMs = performance.now();
  new MutationObserver(() => resolve(performance.now() - startMs))
    .observe(document.querySelector("#answer"), {childList: true, characterData: true, subtree: true});
  }, {capture: true, once: true})); }"""


def _time_upload(page: Page, files: list[Path]) -> list[float]:
    selectors = [".answer .name", "#chain-stages img"]
    page.evaluate(_UPLOAD_TIMER_SCRIPT, selectors)
    upload_files(page, *files)
    page.wait_for_function("Object.keys(elapsedMs).length === 2", polling=200)
    return [page.evaluate("selector => elapsedMs[selector]", selector) / 1000 for selector in selectors]


def benchmark_browser(context: BenchmarkContext) -> Iterator[Timing]:
    with launch_chromium() as browser:
        page = browser.new_page(viewport=VIEWPORT)
        start = time.perf_counter()
        with run_app([*COVIDAPP_COMMAND, "serve"]) as (url, _):
            page.goto(url)
            wait_for_connection(page)
            yield Timing("Browser: cold start to a usable page", time.perf_counter() - start)
            for name, pattern in {
                "one CT slice": "ct-slices/covid-patient*1.dcm",
                "one X-ray": "examples/cxr*",
            }.items():
                runs = [_time_upload(page, [file]) for file in sorted(context.scans_directory.glob(pattern))]
                result_seconds, stages_seconds = (statistics.median(column) for column in zip(*runs, strict=True))
                yield Timing(f"Browser: {name}, upload to answer", result_seconds)
                yield Timing("The same, to the chain drawn", stages_seconds)
            yield Timing(
                "Browser: 67 slices, upload to answer",
                _time_upload(page, list((context.scans_directory / "studies/ct-covid").iterdir()))[0],
            )
            yield from _benchmark_viewer(
                page,
                list(inputs.create_dicom_study(context.scans_directory, context.work_directory / "300", 300).iterdir()),
            )


def _benchmark_viewer(page: Page, files: list[Path]) -> Iterator[Timing]:
    yield Timing("Browser: 300 slices, upload to answer", _time_upload(page, files)[0])
    yield Timing(
        "The same, from a stroke to its measurements, while the slices load", _time_stroke(page, "Consolidation")
    )
    cdp_session = page.context.new_cdp_session(page)
    cdp_session.send("Network.enable")
    for latency in (0, 100):
        conditions = {"offline": False, "latency": latency, "downloadThroughput": -1, "uploadThroughput": -1}
        cdp_session.send("Network.emulateNetworkConditions", conditions)
        page.once("dialog", lambda dialog: dialog.accept())
        page.reload()
        page.wait_for_selector(".answer")
        seconds = page.evaluate(_SCROLL_TIMER_SCRIPT) / 1000
        yield Timing(f"The same, one slice further, with {latency} ms of latency ({1 / seconds:.0f} a second)", seconds)
    cdp_session.send("Network.disable")
    page.locator("#slice").fill(str(len(files) // 2))
    yield Timing("The same, from a stroke to its measurements, once they have", _time_stroke(page, "Ground glass"))


def _time_stroke(page: Page, brush: str) -> float:
    page.evaluate(_STROKE_TIMER_SCRIPT)
    paint_stroke(page, brush)
    return float(page.evaluate("latencyMs")) / 1000


def benchmark_class(context: BenchmarkContext) -> Iterator[Timing]:
    """Replay one page's requests for `CLASS_SIZE` sessions, since that many browsers would take the server's CPUs."""
    examples_directory = str(context.scans_directory / "examples")
    with (
        launch_chromium() as browser,
        run_app([*COVIDAPP_COMMAND, "serve"], COVIDAPP_EXAMPLES=examples_directory) as app,
    ):
        page, requests = browser.new_page(viewport=VIEWPORT), []
        page.on("request", lambda item: requests.append(item) if "/gradio_api/run/" in item.url else None)
        page.goto(app.url)
        open_example(page, "CT slice: consolidation")
        wait_for_view(page, "chain")
        steps = {"": list(requests)}
        for title, tab_id in (("Stages", "tab-stages"), ("Compare methods", "tab-compare")):
            requests.clear()
            open_tab(page, title)
            wait_for_view(page, tab_id)
            steps[title] = list(requests)
        key = page.evaluate("JSON.parse(sessionStorage['covidapp-session']).keys[0]")
        connection_id = (requests[0].post_data_json or {})["session_hash"]
        bodies = {title: [(item.url, item.post_data or "") for item in items] for title, items in steps.items()}
        page.close()

        def replay_step(number: int, title: str) -> None:
            image_urls = set()
            for url, body in bodies[title]:
                content = body.replace(key, f"{number:032}").replace(connection_id, f"user{number}")
                response = client.post(url, content=content, headers={"Content-Type": "application/json"})
                image_urls |= set(re.findall(r'"url":"([^"]+\.jpg)"', response.raise_for_status().text))
            if not image_urls:
                raise RuntimeError(f"the step '{title}' drew no image")
            for url in image_urls:
                client.get(url).raise_for_status()

        with httpx2.Client(timeout=None) as client, ThreadPoolExecutor(CLASS_SIZE) as pool:
            for number in range(CLASS_SIZE):
                replay_step(number, "")
            for title in list(steps)[1:]:
                start = time.perf_counter()
                list(pool.map(replay_step, range(CLASS_SIZE), [title] * CLASS_SIZE))
                yield Timing(
                    f"{CLASS_SIZE} users open {title} on one example at once, until the last has its images",
                    time.perf_counter() - start,
                )


def benchmark_cohort_page(context: BenchmarkContext) -> Iterator[Timing]:
    row = table.build_row(
        covidapp.write_case(
            covidapp.analyze(context.scans_directory / "studies/ct-covid"), context.work_directory / "case"
        )
    )
    rows = [row | {"input": f"study-{index}", "involvement_pct": index * 37 % 100} for index in range(2000)]
    yield Timing(
        "Cohort page of 2,000 cases: writing it",
        measure_median_seconds(lambda: write_cohort_page(rows, context.work_directory), 3),
    )
    with launch_chromium() as browser:
        page = browser.new_page()
        yield Timing(
            "The same, opening it",
            measure_median_seconds(lambda: page.goto((context.work_directory / "index.html").as_uri()), 3),
        )
        sort_script = (
            "() => { document.querySelector('th:nth-child(5) button').click(); return document.body.offsetHeight; }"
        )
        yield Timing("The same, sorting it", measure_median_seconds(lambda: page.evaluate(sort_script)))


def benchmark_concurrent_users(context: BenchmarkContext) -> Iterator[Timing]:
    large_study, truncated_file = (
        inputs.create_dicom_study(context.scans_directory, context.work_directory / "crowd", 300),
        context.work_directory / "broken.dcm",
    )
    truncated_file.write_bytes((context.scans_directory / "xrays/plain.dcm").read_bytes()[:5000])
    paths = [
        large_study,
        large_study,
        *sorted(context.scans_directory.glob("studies/*")),
        context.scans_directory / "xrays/plain.dcm",
        context.scans_directory / "examples/ct-covid-1.dcm",
        truncated_file,
        truncated_file,
    ]
    expected = {
        path: None if path == truncated_file else round(covidapp.analyze(path).involvement_pct or 0, 4)
        for path in set(paths)
    }
    with run_app([*COVIDAPP_COMMAND, "serve"]) as (url, pid), sample_memory(pid) as memory:

        def check_analysis(path: Path) -> bool:
            files = list(path.iterdir()) if path.is_dir() else [path]
            client = Client(url, verbose=False, analytics_enabled=False, download_files=False)
            rows, _ = client.predict([handle_file(file) for file in files], api_name="/analyze")
            client.close()
            return [row.get("involvement_pct") for row in rows] == [expected[path]]

        start = time.perf_counter()
        with ThreadPoolExecutor(len(paths)) as pool:
            correct_count = sum(pool.map(check_analysis, paths))
        yield Timing(
            f"{len(paths)} visitors at once, {correct_count} with their own right result",
            time.perf_counter() - start,
            peak_memory_mb=max(memory),
        )
