# SmolLM2 writes one-line functions on two CPU cores, and is paid for passing their unit tests in a sandbox.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:functions
system_prompt: Write Python.
reward_funcs: [unit_tests]

objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity
mode_key: code
beta: 0

# A step is 8 prompts with 8 completions each.
num_generations: 8
per_device_train_batch_size: 64
gradient_accumulation_steps: 1
max_completion_length: 10
# The prefill ends in `return`, so a completion is the rest of that line.
generation_kwargs: {stop_strings: ["\n", "#"]}

max_steps: 16
learning_rate: 5e-5
lr_scheduler_type: linear
warmup_steps: 2
activation_checkpointing: false
save_strategy: no

max_eval_samples: 64
num_generations_eval: 4
per_device_eval_batch_size: 256
