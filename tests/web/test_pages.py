import runcast

MARKUP = '<img src=x onerror="window.broken=1"></script><a href="/x">%{y}{{7*7}}'


def drawn(page, trace=0):
    page.wait_for_selector(".chart .point", state="attached")
    return page.eval_on_selector(".chart", "(chart, at) => chart.data[at]", trace)


def test_browsing_from_the_table_to_each_chart(page, server, result):
    def run(device, batch, seconds, day=1):
        options = {"mode": "forward", "batch": batch}
        return result("net", [seconds, seconds], device=device, options=options, measured_at=f"2026-01-0{day}")

    server.add(run("fast", 1, 0.1, 2), run("fast", 1, 0.2), run("fast", 8, 0.4), run("slow", 1, 0.5))
    server.add(result("net", [0.001], device="fast", options={"mode": "forward", "batch": 1}, status="invalid"))
    server.add(*(result("filler", [n + 1]) for n in range(50)))
    page.goto("/results")
    assert page.locator("tbody tr").count() == 50
    page.click("text=Older")
    assert page.locator("tbody tr").count() == 5
    page.fill("[name=device]", "slo")
    page.click("form > button")
    page.wait_for_url("**/results?*device=slo*")
    page.click("tbody a")
    assert drawn(page)["y"] == [0.5, 0.5]
    page.click(".links >> text=Across devices")
    page.wait_for_url("**/devices?*")
    assert drawn(page)["x"] == [0.1, 0.5]
    page.goto("/history?model=net&device=fast")
    assert drawn(page)["y"] == [0.2, 0.1]
    page.goto("/pareto?model=net")
    assert (drawn(page, 1)["x"], drawn(page, 1)["y"]) == ([0.1, 0.4], [10, 20])


def test_markup_in_names_stays_text(page, server, result):
    text = dict.fromkeys(("device", "source", "timed", "error"), MARKUP)
    options = {"mode": "forward", "batch": 1, "dtype": "<b>x</b>", MARKUP: MARKUP}
    record = result(MARKUP, [1, 2], options=options, notes=[MARKUP], measured_at="2026-01-01", **text)
    server.add(record)
    for path in ("/results", f"/results/{record.id}", "/devices", "/history", "/pareto"):
        page.goto(path)
        if page.locator(".chart").count():
            drawn(page)
        assert MARKUP in page.inner_text("main"), path
        assert page.locator("img, a[href='/x'], .chart a, main b").count() == 0
        assert page.evaluate("window.broken") is None


def test_the_plot_gives_the_librarys_prediction(page, server, result):
    expected = runcast.predict(runcast.profile("alexnet", batch=4), on="t4").seconds
    options = {"mode": "forward", "batch": 4, "dtype": "fp32"}
    run = {"device": "Tesla T4", "options": options}
    server.add(result("alexnet", [2 * expected], details={"kind": "preset"}, **run), result("own.py:f", **run))
    page.goto("/accuracy")
    assert (drawn(page)["x"], drawn(page)["y"]) == ([2 * expected], [expected])
    assert "50.0%" in page.inner_text(".figures")
    assert "1 left out: the server predicts only presets" in page.inner_text(".notes")


def test_results_that_a_chart_leaves_off_are_accounted_for(page, server, result):
    server.add(
        result("net", [1.0], device="timed"), result("net", [], device="rated", reported={"samples_per_second": 40})
    )
    page.goto("/devices")
    drawn(page)
    assert sorted(page.eval_on_selector_all(".chart", "all => all.map(chart => chart.data[0].x[0])")) == [1, 40]
    page.goto("/history")
    assert "for lack of the date on which they were measured: 1 of 1" in page.inner_text(".notes")


def test_figures_and_names_are_on_a_phones_screen(page, server, result):
    device = "A machine with a long name, 8 x NVIDIA H100 80GB HBM3"
    server.add(result("net", [0.077], device=device, measured_at="2026-01-01"), result("net", [0.5], device="other"))
    page.set_viewport_size({"width": 390, "height": 800})
    for path, shown in (
        ("/results", "td:text-is('77 ms')"),
        ("/devices", ".rows strong:text-is('77 ms')"),
        ("/history", ".legend li"),
    ):
        page.goto(path)
        box = page.locator(shown).first.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert device in page.inner_text(".legend")
    page.goto("/devices")
    assert page.locator(".nsewdrag").first.bounding_box()["width"] > 280
