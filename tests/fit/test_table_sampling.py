import pytest

from runcast import RuncastError
from runcast.fit.operator_tables import SAMPLE_ROWS, read_tables

HEADER = "device,op,dtype,batch,m,n,k,latency_ms\n"


def test_the_sample_does_not_depend_on_how_numbers_are_spelled(tmp_path):
    def sample(ending):
        rows = (f"t4,linear,fp32,1,{m}{ending},64,64,0.5\n" for m in range(1, 2 * SAMPLE_ROWS))
        (tmp_path / "gemm.csv").write_text(HEADER + "".join(rows))
        return read_tables([tmp_path]).observations[0].table.kernels

    assert len(sample("")) == SAMPLE_ROWS
    assert sample(".0") == sample("")


def test_an_empty_dtype_is_named_with_its_line(tmp_path):
    (tmp_path / "gemm.csv").write_text(HEADER + "t4,linear,,1,8,64,64,0.5\n")
    with pytest.raises(RuncastError, match="line 2: dtype is empty"):
        read_tables([tmp_path])
