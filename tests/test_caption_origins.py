"""What a captioner was tuned on stays with its merged copy, and with the captions that a recipe has it write."""

import pandas as pd
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from vqar_reward.captioning.tuning import Tuning, tuning_of
from vqar_reward.data.images import Photo
from vqar_trainers import candidates, merge


def test_the_tuning_of_an_adapter_outlasts_merging_and_captioning(blip_folder, photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(blip_folder)
    get_peft_model(model, LoraConfig(target_modules=["query"])).save_pretrained("adapter")
    tuning = Tuning(reward_parts=frozenset(["siglip"]), photos=frozenset([Photo(photo_folder / "200.png").key]))
    tuning.save(tmp_path / "adapter")
    merge.main("--model_name_or_path adapter --output_dir merged".split())
    assert tuning_of("merged") == tuning
    candidates.main("--dataset_name photos --model_name_or_path merged --max_new_tokens 3 --output out.csv".split())
    written = pd.read_csv("out.csv")
    assert set(written.tuned_on) == {"siglip"}
    assert set(written.image[written.seen_in_training == "yes"]) == {str(photo_folder / "200.png")}
