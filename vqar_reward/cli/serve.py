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
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Serve a reward over HTTP, for trainers that run elsewhere."""
    from vqar_reward import load_reward, web
    from vqar_reward.serving.server import Server

    web.check_access(host, token)
    reward = load_reward(model, device=device, dtype=dtype)
    server = Server(reward if form else reward.without_form(), host, port, token)
    server.run(lambda: print(f"Serving {reward.name} at {server.address}", flush=True))
