"""Kernels that go round torch's dispatcher, and attention that skips a part of its scores."""

import importlib.util

import pytest

from runcast.trace.counting import work_of
from runcast.trace.summary import trace_of

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="torch's CPU build has no Triton")


def calls_of(prediction, prefix):
    ops = trace_of(prediction.profile).segments[0].ops
    return [op.call for op in ops if op.call.name.startswith(prefix)]


@needs_triton
def test_a_triton_kernel_is_counted_by_what_its_programs_do(run_loop):
    found = run_loop(
        """
        import triton
        import triton.language as tl

        @triton.jit
        def tile(number, BLOCK: tl.constexpr):
            return number * BLOCK + tl.arange(0, BLOCK)

        @triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})], key=["K"])
        @triton.jit
        def product(out, unused, left, right, N, K, BLOCK: tl.constexpr):
            rows, columns = tile(tl.program_id(0), BLOCK), tile(tl.program_id(1), BLOCK)
            sums = tl.zeros((BLOCK, BLOCK), tl.float32)
            for step in range(tl.cdiv(K, BLOCK)):
                inner = tile(step, BLOCK)
                a = tl.load(left + rows[:, None] * K + inner[None, :])
                sums = tl.dot(a, tl.load(right + inner[:, None] * N + columns[None, :]), sums)
            tl.store(out + rows[:, None] * N + columns[None, :], sums.to(tl.bfloat16))

        M, N, K = 8192, 4096, 2048
        left, right, out, unused = (
            torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in ((M, K), (K, N), (M, N), (M, M))
        )
        for step in range(10):
            product[lambda meta: (M // meta["BLOCK"], N // meta["BLOCK"])](out, unused, left, right, N, K)
            train(8)
        """
    )
    (call,) = calls_of(found, "triton::")
    work = work_of(call)
    assert work.macs == 8192 * 4096 * 2048
    assert (work.read_bytes, work.written_bytes) == (2 * 2048 * (8192 + 4096), 2 * 8192 * 4096)
    assert found.bound_seconds["compute"] > 2 * work.macs / 125e12  # the A10G's listed peak is 70 TFLOP/s
    assert not any("Not counted" in note for note in found.notes)


def test_a_compiled_cuda_kernel_is_named_and_its_products_are_said_to_be_missing(run_loop):
    found = run_loop(
        """
        kernel = torch.cuda._compile_kernel("__global__ void scan(float* x) { wmma::mma_sync(); }", "scan")
        kernel.set_shared_memory_config(1024)
        for step in range(10):
            kernel(grid=(1, 1, 1), block=(1, 1, 1), args=[train(8), 3])
        """
    )
    assert any("memory traffic alone" in note and "cuda::scan" in note for note in found.notes)
    assert any("Not counted: the matrix products inside cuda::scan" in note for note in found.notes)


def test_an_operator_that_is_written_in_python_counts_as_what_it_runs(run_loop):
    found = run_loop(
        """
        @torch.library.custom_op("mine::square", mutates_args=())
        def square(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda
            return x @ x

        square.register_fake(torch.empty_like)
        x = torch.zeros(1024, 1024, device="cuda")
        for step in range(10):
            square(x)
            train(8)
        """
    )
    assert found.profile.macs == 1024**3 + 2 * 8 * 512 * 32000


ATTENTION = """
    import flash_attn
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    T = 32768
    qkv = torch.nn.Parameter(torch.zeros(3, 1, T, 8, 128, device="cuda", dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([qkv])
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 1024), None, None, T, T, device="cuda")
    starts = torch.arange(0, T + 1, 2048, dtype=torch.int32).cuda()
    for step in range(10):
        q, k, v = qkv
        ({call}).mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "call",
    [
        "flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(1023, 0))",
        "flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 2048, 2048, causal=True)",
        "torch.compile(flex_attention)(*(each.transpose(1, 2) for each in (q, k, v)), block_mask=mask)",
    ],
    ids=["window", "packed", "flex"],
)
def test_attention_takes_the_time_of_the_keys_that_it_visits(run_loop, call):
    """Each query sees 1,024 keys on average, where causal attention over all the tokens would see 16,384."""
    found = run_loop(ATTENTION.format(call=call), on="a100-sxm-80gb")
    flops = 3.5 * 4 * 32768 * 1024 * 8 * 128  # the backward kernel does two and a half times the forward one's
    assert 0.3 < flops / 312e12 / found.bound_seconds["compute"] < 0.8
    assert found.mfu < 1


def test_fp32_for_flash_attention_shows_a_script_for_the_older_autocast(run_loop):
    found = run_loop(
        """
        from flash_attn_interface import flash_attn_func

        for step in range(10):
            with torch.autocast("cuda", torch.bfloat16):
                x = torch.nn.functional.rms_norm(forward(256).view(1, 256, 250, 128), (128,))
                flash_attn_func(x, x, x, causal=True).float().mean().backward()
            optimizer.step()
        """
    )
    assert [call.outputs[0].dtype for call in calls_of(found, "rms_norm")] == ["bf16", "bf16"]


def test_a_compiled_function_may_leave_out_its_last_gradients(run_loop):
    found = run_loop(
        """
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda context, x, factor, unused: x * factor)
            backward = staticmethod(lambda context, gradient: (gradient, None))

        loss = torch.compile(lambda: Scale.apply(forward(8), 2.0, 0).mean())
        for step in range(10):
            loss().backward()
            optimizer.step()
        """
    )
    assert found.profile.macs == 2 * 8 * 512 * 32000


def test_state_in_a_tensor_subclass_takes_the_memory_of_what_it_wraps(run_loop):
    found = run_loop(
        """
        class Codes(torch.Tensor):
            @staticmethod
            def __new__(cls, like):
                wrapper = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
                wrapper.codes = torch.zeros_like(like, dtype=torch.uint8)
                return wrapper

            def __tensor_flatten__(self):
                return ["codes"], None

            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs=None):
                raise NotImplementedError(func)

        class Small(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                self.state[model.weight].setdefault("moment", Codes(model.weight))
                model.weight.sub_(model.weight.grad)

        optimizer = Small([model.weight], {})
        for step in range(10):
            forward(8).mean().backward()
            optimizer.step()
        """
    )
    assert found.memory.optimizer_bytes == 512 * 32000
