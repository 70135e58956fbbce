"""The supervised stage: teach a captioner to write like its reference captions.

Build a small BLIP from a pretrained ViT and BERT:

    accelerate launch recipes/sft_blip.py --dataset_name data/flickr8k --output_dir runs/sft

Or tune an existing one:

    accelerate launch recipes/sft_blip.py --model_name_or_path Salesforce/blip-image-captioning-large \\
        --dataset_name data/coco/annotations/captions_train2017.json --output_dir runs/sft

The program is `trainers/sft.py`, so that an installed copy has it too. docs/training.md lists the flags.
"""

from vqar_trainers.sft import main

if __name__ == "__main__":
    main()
