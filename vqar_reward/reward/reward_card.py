"""The `README.md` of a saved reward."""

import jinja2

from vqar_reward.reward.config import VQARConfig

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vqar_reward.reward", "."), trim_blocks=True)


def model_card(config: VQARConfig) -> str:
    return _TEMPLATES.get_template("reward_card.md").render(config=config, **config.provenance) + "\n"
