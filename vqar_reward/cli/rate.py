"""`vqar-reward rate`"""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

from typer import Argument, Option

from vqar_reward.cli import options, rows
from vqar_reward.errors import InputError


@rows.with_source
def rate(
    pairs: Annotated[list[Path] | None, Argument(help="Tables, COCO files or folders with captions, to add.")] = None,
    *,
    output: Annotated[Path, Option(help="The .sqlite file for the votes. One that exists is continued.")],
    task: Annotated[
        Literal["votes", "claims", "pairs"] | None,
        Option(help="Say yes or no, mark the false words, or choose between two. Default: as before, or votes."),
    ] = None,
    votes_per_pair: Annotated[
        int | None, Option(min=1, help="How many raters answer for each pair. Default: as before, or 3.")
    ] = None,
    uncertain_first: Annotated[
        bool, Option("--uncertain-first", help="In the train split, start where the reward is least sure.")
    ] = False,
    host: Annotated[
        str | None, Option(help="Anything but loopback needs --token. Default: as before, or 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="0 picks a free one. Default: as before, or 8000.")
    ] = None,
    token: Annotated[str | None, Option(envvar="VQAR_REWARD_TOKEN", help="A secret that raters' links hold.")] = None,
    new_token: Annotated[bool, Option("--new-token", help="Let --token replace the study's. Old links stop.")] = False,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    layout: rows.Layout,
) -> None:
    """Serve a page on which people rate captions, mark their false words, or choose between two."""
    from vqar_reward import web
    from vqar_reward.apps.rating import queue, rating_server, restart
    from vqar_reward.data.store import SUFFIX, Store
    from vqar_reward.report.document import counted

    if output.suffix != SUFFIX:
        raise InputError(f"Votes are kept in SQLite. Name an --output that ends in {SUFFIX}.")
    store = Store(output, create=bool(pairs))
    study = restart.next_study(store, token, new_token, task=task, votes_per_pair=votes_per_pair, host=host, port=port)
    if uncertain_first and study.task != "votes":
        raise InputError(f"Figures from the task `{study.task}` need a random sample. Leave out --uncertain-first.")
    restart.check_photos(store.photos())
    new_pairs = queue.read_pairs(map(layout.source, pairs), study.task, store.photos()) if pairs else []
    if uncertain_first and new_pairs:
        new_pairs = queue.uncertain_first(new_pairs, options.load_reward(model, device, dtype, feature_cache))

    app = rating_server.make_app(store, study.votes_per_pair, token, study.host, study.task)
    listener = rating_server.make_server(app, study.host, study.port)
    bound_port = int(getattr(listener, "effective_port", study.port))  # With port 0, the system has chosen it.
    store.add(new_pairs, study._replace(port=bound_port))  # This comes last, so that a failed start changes nothing.
    query = f"?{urlencode({'token': token})}" if token else ""
    print(f"Rate at {web.address(listener, study.host, study.port)}/{query}", flush=True)
    wanted = counted(study.votes_per_pair, "vote")
    print(f"Each pair gets {wanted}. Each is saved to {output} at once. Ctrl+C stops the server.", flush=True)
    listener.run()
