"""The `README.md` of a saved reward."""

import jinja2

from vqar_reward.scorers.vqar.config import VQARConfig

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vqar_reward.scorers.vqar", "."), trim_blocks=True)


def model_card(config: VQARConfig) -> str:
    return _TEMPLATES.get_template("card.md").render(config=config, **config.provenance) + "\n"
