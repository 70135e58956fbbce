"""Tune a BLIP or a chat model on the VQAR reward with TRL's own GRPO, or with `--algorithm rloo` its RLOO.

    accelerate launch recipes/grpo_blip.py --model_name_or_path Salesforce/blip-image-captioning-large \\
        --dataset_name photos/ --output_dir runs/grpo

The program is `trainers/grpo.py`, so that an installed copy has it too. docs/training.md lists the flags.
"""

from vqar_trainers.grpo import main

if __name__ == "__main__":
    main()
