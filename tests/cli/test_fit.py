import json

import pytest

from runcast.hardware.catalogue import find_device
from runcast.runtimes.kernels import Matmul
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.datasheet.parameters import read_parameters

HEADER = "device,op,dtype,batch,m,n,k,latency_ms,source_split"
# An RTX 3080 that reaches 14 TFLOPS, where the priors expect about 21.
ROWS = [
    f"rtx-3080,linear,fp32,1,{m},{n},2048,{2 * m * n * 2048 / 14e9:.4f},train"
    for m in (2048, 4096, 8192)
    for n in (2048, 4096)
]


def fit(cli, folder, lines, *options):
    (folder / "gemm.csv").write_text("\n".join(lines))
    return cli("fit", folder, "-o", folder / "out.json", "--overwrite", *options)


def test_a_fit_predicts_a_shape_that_it_never_saw(cli, tmp_path):
    result = fit(cli, tmp_path, [HEADER, *ROWS, "abacus,linear,fp32,1,8,8,8,1,train"], "--json")
    assert json.loads(result.stdout)["rows_left_out"] == {"unknown device abacus": 1}
    model = cost_model_for(find_device("rtx-3080"), parameters=read_parameters(tmp_path / "out.json"))
    (seconds,) = model.price([Matmul(1, 6144, 3072, 4096, "fp32")]).seconds
    assert seconds == pytest.approx(2 * 6144 * 3072 * 4096 / 14e12, rel=0.05)


def test_a_table_of_one_device_changes_no_other_and_its_test_split_is_left_out(cli, tmp_path):
    result = fit(cli, tmp_path, [HEADER, *ROWS, "rtx-3080,linear,fp32,1,4096,4096,4096,999,test"], "--json")
    assert json.loads(result.stdout)["rows_left_out"] == {"the source's own test split": 1}
    kernels = [Matmul(1, 6144, 3072, 4096, "fp32"), Matmul(1, 64, 64, 64, "bf16")]
    for device in map(find_device, ("rtx-3090", "h100-sxm")):
        fitted = cost_model_for(device, parameters=read_parameters(tmp_path / "out.json"))
        assert fitted.price(kernels).seconds == pytest.approx(cost_model_for(device).price(kernels).seconds)


def test_row_order_and_a_spreadsheets_habits_change_nothing(cli, tmp_path):
    fit(cli, tmp_path, [HEADER, *ROWS])
    clean = (tmp_path / "out.json").read_text()
    messy = [line.upper().replace(",", ";").replace(".", ",") for line in (HEADER, *reversed(ROWS))]
    assert fit(cli, tmp_path, ["My timings", "", *messy]).status == 0
    assert (tmp_path / "out.json").read_text() == clean


def test_end_to_end_tables_in_a_folder_are_never_read(cli, tmp_path):
    (tmp_path / "e2e_nodes.csv").write_text("\n".join([HEADER, *ROWS]))
    assert "holds no operator table" in cli("fit", tmp_path).stderr


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "t4,linear,fp32,1,8,8,8,0,train"], "line 2: latency_ms must be above zero"),
        ([HEADER, "t4,linear,fp32,1,8.5,8,8,1,train"], "m must be a whole number"),
        ([HEADER, "t4,linear,bf16,1,8,8,8,1,train"], "t4 has no bf16"),
        (["device,op,dtype,latency_ms", "t4,linear,fp32,1"], "no columns give the shape"),
    ],
)
def test_a_bad_table_is_refused_and_nothing_is_written(cli, tmp_path, lines, message):
    result = fit(cli, tmp_path, lines)
    assert (result.status, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "out.json").exists()
