"""Builds vLLM's configuration from each `vllm serve` command that it is given. It runs in vLLM's own environment."""

import sys

import vllm
import vllm.platforms
from verdicts import print_verdicts
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class AbsentGpus(Platform):
    """Answers as a node of eight H100s would. It is not vLLM's CUDA platform, whose imports need a driver."""

    _enum, device_name, device_type = PlatformEnum.OOT, "cuda", "cuda"
    device_count = staticmethod(lambda: 8)
    get_device_name = staticmethod(lambda device_id=0: "NVIDIA H100")
    get_device_total_memory = staticmethod(lambda device_id=0: 80 * 2**30)
    get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
    import_kernels = staticmethod(lambda: None)
    supports_eplb = staticmethod(lambda: True)


def main() -> int:
    vllm.platforms._current_platform = AbsentGpus()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())

    def configure(words: list[str]) -> str:
        arguments = parser.parse_args(words[words.index("serve") + 1 :])
        arguments.model = arguments.model_tag
        validate_parsed_serve_args(arguments)
        engine = AsyncEngineArgs.from_cli_args(arguments)
        config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=arguments.headless)
        return f"with a context of {config.model_config.max_model_len:,}"

    return print_verdicts(f"vLLM {vllm.__version__}", configure)


if __name__ == "__main__":
    sys.exit(main())
