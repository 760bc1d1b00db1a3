# Dr.GRPO with LoRA on LLaDA, a masked diffusion model. A completion costs one forward pass per token.
extends: dr-grpo
model_name_or_path: GSAI-ML/LLaDA-8B-Instruct
trust_remote_code: true
dtype: bfloat16
policy_type: masked_diffusion
use_vllm: false
mask_token_id: 126336
diffusion_batch_size: 8
activation_checkpointing: false

use_peft: true
lora_r: 64
lora_alpha: 64
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, attn_out, ff_proj, up_proj]
learning_rate: 1e-5

max_completion_length: 256
gradient_accumulation_steps: 4
eval_strategy: no
eval_greedy_only_enabled: true
per_device_eval_batch_size: 16
