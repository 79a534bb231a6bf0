"""Builds vLLM's configuration from each `vllm serve` command that it is given. It runs in vLLM's own environment."""

import shlex
import sys

import vllm
import vllm.platforms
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

    parser, refused = make_arg_parser(FlexibleArgumentParser()), 0
    for command in sys.argv[1:]:
        try:
            words = shlex.split(command)
            arguments = parser.parse_args(words[words.index("serve") + 1 :])
            arguments.model = arguments.model_tag
            validate_parsed_serve_args(arguments)
            engine = AsyncEngineArgs.from_cli_args(arguments)
            config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=arguments.headless)
            verdict = f"accepts, with a context of {config.model_config.max_model_len:,}"
        except (Exception, SystemExit) as error:
            verdict, refused = f"REFUSES ({error})", refused + 1
        print(f"vLLM {vllm.__version__} {verdict}: {command}", flush=True)
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())
