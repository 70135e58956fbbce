"""Tune a captioner with PPO on the VQAR reward.

The demo, which needs no data:

    accelerate launch recipes/ppo_blip.py

Your captioner and your photos, which need no captions:

    accelerate launch recipes/ppo_blip.py --model_name_or_path Salesforce/blip-image-captioning-large \\
        --dataset_name photos/ --heldout_ratings ratings.csv --output_dir runs/ppo

The program is `trainers/ppo.py`, so that an installed copy has it too. docs/training.md lists the flags.
"""

from vqar_trainers.ppo import main

if __name__ == "__main__":
    main()
