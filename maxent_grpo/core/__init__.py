"""The mathematics as pure functions on tensors, for use in any trainer. They import torch only.

A tensor has one row for each prompt and one column for each of its G completions. A reward of NaN marks a completion
that nobody scored: it gets the advantage 0, and takes no part in its group's statistics.
"""

# Importing an estimator also registers it as an `advantage_estimator`.
from maxent_grpo.core.estimators.grpo import grpo_advantages as grpo_advantages
from maxent_grpo.core.estimators.max_at_k import max_at_k_advantages as max_at_k_advantages
from maxent_grpo.core.estimators.maxrl import maxrl_advantages as maxrl_advantages
from maxent_grpo.core.estimators.pass_at_k import pass_at_k_advantages as pass_at_k_advantages
from maxent_grpo.core.estimators.rarity import rarity_advantages as rarity_advantages
from maxent_grpo.core.estimators.xdr import xdr_advantages as xdr_advantages
from maxent_grpo.core.listwise import listwise_log_targets as listwise_log_targets
from maxent_grpo.core.listwise import listwise_loss as listwise_loss
from maxent_grpo.core.listwise import listwise_weights as listwise_weights
from maxent_grpo.core.seed import seed_scale as seed_scale
from maxent_grpo.core.seed import semantic_entropy as semantic_entropy
from maxent_grpo.core.shaping import with_entropy_bonus as with_entropy_bonus
