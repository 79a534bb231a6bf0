"""The layouts that serving engines take."""

from runcast.base.errors import RuncastError
from runcast.runtimes.layout import MAX_DEVICES, Layout
from runcast.runtimes.server_settings import ServerSettings

# The options of a layout that are for training.
NOT_DEPLOYED = ("cp", "virtual_stages", "shard", "shard_group", "accumulate")


def devices_of(layout: Layout, server: ServerSettings) -> int:
    """With those that only prefill."""
    return layout.tp * layout.pp * (layout.dp + (server.prefill_replicas or 0))


def check_deployment(layout: Layout, server: ServerSettings, ep: int) -> None:
    """`ep` comes apart from the layout, which would refuse it first and by a looser rule."""
    if (devices := devices_of(layout, server)) > MAX_DEVICES:
        raise RuncastError(f"the layout has {devices:,} devices, over the limit of {MAX_DEVICES:,}.")
    tp, dp = layout.tp, layout.dp
    spans_replicas = ep % tp == 0 and dp % (ep // tp) == 0 and not server.prefill_replicas
    if tp % ep and not spans_replicas:
        raise RuncastError(
            f"ep is {ep}, which must divide tp ({tp}), or be tp times a divisor of dp ({dp}) "
            "where there are no prefill replicas."
        )
