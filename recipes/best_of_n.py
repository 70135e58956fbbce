"""Search several captions for each photo, rank them by the reward, tune on the winners, and go on to new photos.

    accelerate launch recipes/best_of_n.py --model_name_or_path Salesforce/blip-image-captioning-large \\
        --dataset_name photos/ --output_dir runs/best-of-n

It takes the flags and Accelerate configs of ppo_blip.py. `--beam_search false` samples in place of searching.
"""

from vqar_trainers.best_of_n import main

if __name__ == "__main__":
    main()
