"""Which results the charts of records rank against each other."""

from runcast.results.importers.scan import Scan

FORWARD = {"mode": "forward", "batch": 1}


def rows_of(page, address):
    """The rows of each chart, as their figures and names."""
    page.goto(address)
    return page.eval_on_selector_all(".rows", "all => all.map(rows => [...rows.children].map(row => row.innerText))")


def test_two_machines_with_one_cpu_name_stay_apart(page, server, result):
    def run(seconds, id, cores):
        return result(
            "net", [seconds], device="Xeon", options=FORWARD, host={"hardware_id": id, "cpu": {"cores": cores}}
        )

    server.add(run(0.1, "large", 32), run(0.2, "large", 32), run(0.4, "small", 2))
    assert rows_of(page, "/devices") == [["100 ms Xeon (32 cores)", "400 ms Xeon (2 cores)"]]
    server.add(run(0.3, "other", 2))
    (rows,) = rows_of(page, "/devices")
    assert rows == ["100 ms Xeon (machine large)", "300 ms Xeon (machine other)", "400 ms Xeon (machine small)"]


def test_different_image_sizes_are_not_ranked_against_each_other(page, server, result):
    sizes = {"small": 128, "usual": 224, "large": 448}
    server.add(
        *(result("net", [size], device=name, options=FORWARD | {"image_size": size}) for name, size in sizes.items())
    )
    for path in ("/devices", "/pareto"):
        page.goto(path)
        page.wait_for_selector(".chart.drawn")
        drawn = page.eval_on_selector_all(".chart", "all => all.map(chart => chart.data.flatMap(trace => trace.x))")
        assert sorted(drawn) == [[128], [224], [448]]


def test_an_mlperf_run_that_is_stored_as_its_log_and_as_a_published_row_is_one_row(page, server, shared_data):
    records = list(Scan().records([shared_data / "results" / "mlperf-v5.1"]))
    server.add(*records)
    assert len([each for each in records if "RTX-2000E" in each.device]) == 6  # three scenarios, twice each
    rows = sorted(rows_of(page, "/devices?model=resnet50&device=RTX-2000E"))
    assert rows == [[f"{figure} NVIDIA RTX-2000E-Ada-16GB, int8"] for figure in ("1.46 ms", "505 us", "6.61 k/s")]
    assert [len(chart) for chart in rows_of(page, "/devices?model=llama3.1-8b")] == [1]


def test_every_point_of_a_chart_of_records_is_in_a_table(page, server, result):
    runs = [result("net", [1 + n], options=FORWARD, measured_at=f"2026-01-01T00:{n:02}") for n in range(60)]
    server.add(*runs)
    for path in ("/history", "/pareto"):
        page.goto(path)
        page.wait_for_selector(".chart.drawn")
        assert page.locator(".chart .scatterlayer .point").count() == page.locator("tbody tr").count() == 60
