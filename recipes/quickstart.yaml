# A small model learns to name a number that fits a rule, on two CPU cores. Each prompt has several right answers.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:numbers

# Dr.GRPO, but rows that give the same right answer share its reward, so the model keeps many answers.
objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity

# A step is 4 prompts with 64 completions each. Large groups cost little, since equal tokens are computed once.
num_generations: 64
per_device_train_batch_size: 256
gradient_accumulation_steps: 1
max_completion_length: 3

# The rate stays up for most of the run: with a decay from the start, some seeds learn too slowly.
max_steps: 66
learning_rate: 1e-4
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 22, decay_type: linear}
warmup_steps: 5
bf16: false
activation_checkpointing: false
save_strategy: no

num_generations_eval: 8
eval_temperature: 0.7
per_device_eval_batch_size: 256
