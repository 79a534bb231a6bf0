"""Every operator in torch's list that multiplies matrices has a formula that fits its schema."""

import inspect
import re

import torch

from runcast.sources.tracing.recorder.schemas import schema_of
from runcast.trace.counting import FORMULAS

PRODUCTS = re.compile(
    r"(^|_|:)(b?mm|addb?mm|baddbmm|hspmm|(add)?mv|v?dot|addr)(_|$)|matmul|linear|conv(?!ert)|attention|lstm|gru|rnn|transformer"
)
# They repack weights, pick an algorithm, or resample.
NO_PRODUCT = re.compile(
    r"pack$|prepack(_|$)|unpack|pack_gemm|reorder|upsample|_search$|quantize_weight|^make_|_(stride|padding|dilation|groups|transpose)$"
)
LIBRARIES = ("aten", "quantized", "_quantized", "sparse", "mkldnn", "onednn", "mkl")


def operators():
    for name in torch._C._dispatch_get_all_op_names():
        library, packet, overload = re.fullmatch(r"(\w+)::(\w+)\.?(\w*)", name).groups()
        if library in LIBRARIES:
            yield schema_of(getattr(getattr(getattr(torch.ops, library), packet), overload or "default"))


def test_no_product_convolution_attention_or_recurrent_operator_lacks_a_formula():
    heavy = [each for each in operators() if PRODUCTS.search(each.name) and not NO_PRODUCT.search(each.name)]
    assert len(heavy) > 200
    assert sorted({each.name for each in heavy if not each.is_composite and each.name not in FORMULAS}) == []


def test_each_formula_asks_only_for_arguments_that_its_operator_has():
    misfits = []
    for schema in operators():
        if schema.name in FORMULAS and not schema.is_view:
            parameters = inspect.signature(FORMULAS[schema.name][1]).parameters.values()
            needed = {each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD}
            if missing := needed - {"out", *schema.kept}:
                misfits.append((schema.name, schema.overload, missing))
    assert misfits == []
