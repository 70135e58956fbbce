"""`vqar-reward serve`"""

from typing import Annotated

from typer import Option

from vqar_reward.cli import options


def serve(
    *,
    model: options.Model = None,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: Annotated[str | None, Option(envvar="VQAR_REWARD_TOKEN", help="A secret that clients must send.")] = None,
    form: options.Form = True,
    by_claims: options.ByClaims = False,
    language: Annotated[
        str, Option(help="Of the captions that trainers send, such as de. Or tags, or figures.")
    ] = "en",
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Serve a reward over HTTP, for trainers that run elsewhere."""
    from vqar_reward import load_reward, web
    from vqar_reward.apps.serving.reward_server import Server
    from vqar_reward.scorers.claim_verifier import as_verifier

    token = token and token.strip()  # A file's last newline often comes along.
    web.check_access(host, token)
    reward = load_reward(model or ("strict" if by_claims else None), device=device, **options.precision(dtype))
    if by_claims:
        reward = as_verifier(reward).by_claims()
    server = Server(reward if form else reward.without_form(), host, port, token, language)
    server.run(lambda: print(f"Serving {reward.name} at {server.address}", flush=True))
