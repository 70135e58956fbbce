# The run that made examples/tuned/smolvlm-256m, with PPO's defaults. Add --dataset_name and --output_dir.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
eval_photos: 16
eval_steps: 16
save_steps: 16
logging_steps: 2
