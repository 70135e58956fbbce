"""Write several captions for each photo, rank them by the reward, tune on the winners, and repeat.

    accelerate launch recipes/best_of_n.py --model_name_or_path Salesforce/blip-image-captioning-base \\
        --dataset_name photos/ --output_dir runs/best-of-n

It takes the flags and Accelerate configs of ppo_blip.py, and `--beam_search`.
"""

from vqar_trainers.best_of_n import main

if __name__ == "__main__":
    main()
