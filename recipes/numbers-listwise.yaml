# Listwise MaxEnt on the numbers task, on two CPU cores. Its accuracy depends much on the seed.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:numbers

objective: maxent_listwise
# Tied groups stay in the loss, where they spread the model's guesses. A sharp target keeps that from running away.
maxent_q_temperature: 0.55
maxent_length_normalize_policy: true
maxent_use_clip_objective: true

# A step is 8 prompts with 8 completions each.
num_generations: 8
per_device_train_batch_size: 64
gradient_accumulation_steps: 1
max_completion_length: 3

max_steps: 50
learning_rate: 1e-5
lr_scheduler_type: constant
bf16: false
activation_checkpointing: false
save_strategy: no

num_generations_eval: 8
per_device_eval_batch_size: 128
