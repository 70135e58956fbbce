# A start for a chat model of 2B to 8B parameters on GPUs. It has not been run. Add --dataset_name and --output_dir.
model_name_or_path: Qwen/Qwen3-VL-4B-Instruct
prompt: Describe this image in detail.
use_peft: true
load_in_4bit: true  # It needs the `quantised` extra. Leave it out if the model fits in bfloat16.
activation_checkpointing: true
max_completion_length: 128
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
num_generations: 8
num_iterations: 1
learning_rate: 1.0e-4
beta: 0.01
max_steps: 500
eval_steps: 50
save_steps: 50
dataloader_num_workers: 4
