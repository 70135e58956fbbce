"""Write greedy, beam and sampled captions of a folder of photos, for `vqar-reward rate`.

python recipes/candidates.py --dataset_name photos/ --model_name_or_path runs/sft runs/ppo --output candidates.jsonl
"""

from vqar_trainers.candidates import main

if __name__ == "__main__":
    main()
