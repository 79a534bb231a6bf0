import json
import shutil
import subprocess
import sys

import pytest

HOSTILE = "<img src=x onerror=alert(1)>[red]%{x}\x1b[2J"


@pytest.fixture
def trace(gpu_job, tmp_path):
    """Each step is 4 products of 600 us, and 5 ms of the host's that hide them."""

    def write(name="aten::mm", **options):
        job = gpu_job(**options)
        for _ in job.steps(2):
            with job.range(f"{name}(1): f", "python_function"):
                for _ in range(3):
                    job.operator("aten::mm", "gemm_bf16", 600, [4096, 4096], [4096, 4096])
                job.operator(name, name, 600, [4096, 4096], [4096, 4096])
            with job.range(name):
                job.work(4960)
        return job.save(tmp_path / "trace.json")

    return write


def test_json_is_one_object_with_the_fixed_keys(cli, trace):
    answer = json.loads(cli("explain", trace(), "--on", "a100-sxm-80gb,h100-sxm", "--json").stdout)
    assert answer["device"] == "a100-sxm-80gb"
    assert (answer["step_seconds"], answer["kernel_seconds"]) == pytest.approx((5e-3, 2.4e-3))
    assert answer["breakdown_seconds"] == pytest.approx(
        {"compute": 2.4e-3, "communication": 0, "loading": 0, "host": 2.6e-3}
    )
    (operator,) = answer["operators"]
    assert (operator["name"], operator["calls"], operator["flops"]) == ("aten::mm", 4, 4 * 2 * 4096**3)
    assert 4 * 2 * 4096**3 / 312e12 < operator["expected_seconds"] < 3e-3
    assert [each["kind"] for each in answer["findings"]] == ["host_work"]
    own, faster = answer["predictions"]
    assert (own["seconds"], own["kernel_seconds"]) == pytest.approx((5e-3, 2.4e-3), rel=0.02)
    assert (faster["device"], faster["fits"]) == ("h100-sxm", None)
    assert faster["kernel_seconds"] < own["kernel_seconds"] / 2


def test_the_answer_is_said_in_a_sentence(cli, trace):
    assert (
        "A step takes 5 ms on a100-sxm-80gb, and 52% of that is waiting for the host." in cli("explain", trace()).stdout
    )


def test_dp_alone_predicts_on_the_traces_own_gpu(cli, shared_data):
    path = shared_data / "traces" / "tracelens" / "mi300x-resnet-ddp-checkpointing.json.gz"
    answer = json.loads(cli("explain", path, "--dp", 1, "--json").stdout)
    (alone,) = answer["predictions"]
    assert (alone["device"], alone["dp"]) == ("mi300x", 1)
    assert alone["seconds"] < answer["step_seconds"]


def test_an_unknown_gpu_is_explained_and_needs_a_name_only_to_predict(cli, trace):
    path = trace(gpu=("Acme 9000", 10**10, 7))
    assert 'The catalogue has no "Acme 9000"' in cli("explain", path).stdout
    refused = cli("explain", path, "--on", "h100-sxm")
    assert (refused.status, "--traced-on DEVICE" in refused.stderr) == (2, True)
    assert json.loads(cli("explain", path, "--on", "h100-sxm", "--traced-on", "l4", "--json").stdout)["device"] == "l4"


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--on", "h10"], "unknown device"), (["--dp", "0"], "dp"), (["--traced-on", "x"], "unknown")]
)
def test_bad_options_are_refused_before_the_trace_is_read(cli, flags, cause):
    result = cli("explain", "missing.json", *flags)
    assert (result.status, cause in result.stderr, "missing.json" in result.stderr) == (2, True, False)


def test_explain_does_not_import_torch(trace, tmp_path):
    flags = ["--on", "h100-sxm", "--html", str(tmp_path / "page.html")]
    command = [sys.executable, "-X", "importtime", "-m", "runcast", "explain", str(trace()), *flags]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "msgspec" in modules
    assert "torch" not in modules


def test_names_from_a_trace_stay_text_in_the_terminal(cli, trace, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    result = cli("explain", trace(HOSTILE, gpu=(HOSTILE, 10**10, 7)), "--verbose")
    assert "\x1b" not in result.stdout
    assert result.stdout.count(HOSTILE.replace("\x1b", "\\x1b")) >= 4


def test_the_page_draws_the_breakdown_and_the_roofline_and_names_stay_text(cli, trace, tmp_path, need):
    need(shutil.which("chromium"), "Chromium")
    from playwright.sync_api import sync_playwright

    path = tmp_path / "page.html"
    assert cli("explain", trace(HOSTILE), "--html", path).status == 0
    with sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 375, "height": 800})
        page.set_default_timeout(300_000)
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", seen.append)
        page.goto(path.as_uri())
        page.locator(".scatterlayer .point").first.wait_for()
        assert page.locator(".barlayer .point").count() == 4
        assert HOSTILE in page.locator("section", has_text="What would make it faster").text_content()
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert seen == [path.as_uri()]
