"""`vqar-reward rate`"""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from vqar_reward.cli import options, rows
from vqar_reward.errors import InputError


@rows.with_source
def rate(
    pairs: Annotated[list[Path] | None, Argument(help="Tables, COCO files or folders with captions, to add.")] = None,
    *,
    output: Annotated[Path, Option(help="The .sqlite file for the votes. One that exists is continued.")],
    votes_per_pair: Annotated[
        int | None, Option(min=1, help="How many raters answer for each pair. Default: as before, or 3.")
    ] = None,
    uncertain_first: Annotated[
        bool, Option("--uncertain-first", help="In the train split, start where the reward is least sure.")
    ] = False,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: Annotated[str | None, Option(envvar="VQAR_REWARD_TOKEN", help="A secret that raters' links hold.")] = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    layout: rows.Layout,
) -> None:
    """Serve a page on which people say whether each caption is good."""
    from vqar_reward import web
    from vqar_reward.data import store
    from vqar_reward.rating import queue, server

    web.check_access(host, token)
    if output.suffix != store.SUFFIX:
        raise InputError(f"Votes are kept in SQLite. Name an --output that ends in {store.SUFFIX}.")
    waiting = queue.read_pairs(layout.source(path) for path in pairs) if pairs else []
    if uncertain_first and waiting:
        waiting = queue.uncertain_first(waiting, options.load_reward(model, device, dtype, feature_cache))
    votes = store.Store(output, create=bool(pairs))
    votes_per_pair = votes.open_study(votes_per_pair, has_token=token is not None)
    if waiting:
        votes.add(waiting)

    listener = server.make_server(server.make_app(votes, votes_per_pair, token, host), host, port)
    query = f"?{urlencode({'token': token})}" if token else ""
    print(f"Rate at {web.address(listener, host, port)}/{query}", flush=True)
    print(
        f"Each pair gets {votes_per_pair} votes. Each is saved to {output} at once. Ctrl+C stops the server.",
        flush=True,
    )
    listener.run()
