"""Where the first release kept `VQARReward`. Programs and pickles still name it."""

from vqar_reward.scorers.base import Ranked
from vqar_reward.scorers.vqar.model import Judgement
from vqar_reward.scorers.vqar.reward import Explanation, VQARReward, WordSupport
from vqar_reward.scorers.vqar.stored import PACKAGED

__all__ = ["PACKAGED", "Explanation", "Judgement", "Ranked", "VQARReward", "WordSupport"]
