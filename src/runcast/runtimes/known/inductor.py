"""torch.compile in its default mode, with no graph breaks."""

from runcast.runtimes.passes.as_recorded import compile_regions
from runcast.runtimes.passes.fusion import compile_step
from runcast.runtimes.runtime import OwnPass, Runtime

RUNTIMES = (Runtime(name="compiled", compiled=True, passes=(OwnPass(compile_step, after=compile_regions),)),)
