"""Where the first release kept `VQARReward`. Programs and pickles still name it."""

from vqar_reward.scorers.base import Ranked
from vqar_reward.scorers.vqar.reward import PACKAGED, Explanation, Judgement, VQARReward, WordSupport

__all__ = ["PACKAGED", "Explanation", "Judgement", "Ranked", "VQARReward", "WordSupport"]
