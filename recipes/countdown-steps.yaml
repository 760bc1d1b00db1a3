# Countdown in three steps, in minutes on one CPU core. First train its start from scratch: python scripts/pretrain.py
model_name_or_path: runs/countdown-steps-start
dataset_name: task:countdown_steps
task_difficulty: 3
# No puzzle is seen twice.
max_train_samples: 8000
max_completion_length: 12

objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity
# Without it, pass@64 falls below the start's.
beta: 0.02
# A solution that is found once in hundreds of samples is trained on again.
replay_coef: 2

# A step is 16 puzzles with 32 completions each.
num_generations: 32
per_device_train_batch_size: 512
gradient_accumulation_steps: 1

max_steps: 300
learning_rate: 3e-4
lr_scheduler_type: linear
warmup_steps: 10
bf16: false
activation_checkpointing: false
save_strategy: no

max_eval_samples: 128
num_generations_eval: 64
per_device_eval_batch_size: 1024
