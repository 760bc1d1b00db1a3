# The tables of docs/exploration.md. DATA is the folder of one ModeBench task, and further options go in ARGS.
.PHONY: screen-countdown screen-graph screen-steps study-countdown study-graph study-steps

# Settings are chosen on the last 64 training prompts, which are then not trained on.
VALIDATION := --dataset_train_split 'train[:320]' --eval_dataset_split 'train[320:]'
ON_DATA = "$(or $(DATA),$(error Name the task's folder, as in DATA=data/level1/countdown))"
EXACT = $(BIN)/python scripts/exact_pass_at_k.py $< runs/$@ --pass_at_1 0.1 0.12 0.14 --baselines dr-grpo strong-kl

screen-countdown screen-graph: screen-%: runs/%-form
	$(BIN)/python scripts/blind_guessing.py $(ON_DATA) --split 'train[320:]' --train_split 'train[:320]'
	$(BIN)/maxent-grpo compare modebench-$* study/modebench-$*/*.yaml --dataset_name $(ON_DATA) \
		$(VALIDATION) --verdict_metric pass@8 --max_steps 80 --seeds 100 --jobs 2 --output_dir runs/$@ $(ARGS)

study-countdown study-graph: study-%: runs/%-form
	$(BIN)/python scripts/blind_guessing.py $(ON_DATA)
	$(BIN)/maxent-grpo compare study/modebench-$*/listwise.yaml modebench-$* --dataset_name $(ON_DATA) \
		--verdict_metric pass@8 --seeds 1 2 3 --jobs 2 --output_dir runs/$@ $(ARGS)

screen-steps: runs/countdown-steps-start
	$(BIN)/maxent-grpo compare countdown-steps study/countdown-steps/*.yaml \
		--eval_dataset_split validation --seeds 100 --jobs 2 --output_dir runs/$@ $(ARGS)
	$(EXACT) light-kl --split validation --puzzles 600

study-steps: runs/countdown-steps-start
	$(BIN)/maxent-grpo compare study/countdown-steps/dr-grpo.yaml study/countdown-steps/strong-kl.yaml countdown-steps \
		--seeds 1 2 3 --jobs 2 --output_dir runs/$@ $(ARGS)
	$(EXACT)

runs/countdown-form: FORM_STEPS := 25
runs/graph-form: FORM_STEPS := 10
runs/countdown-form runs/graph-form: runs/%-form: | $(VENV)/.modebench
	$(BIN)/python scripts/warm_start.py modebench-$* --dataset_name $(ON_DATA) \
		--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --max_steps $(FORM_STEPS) --learning_rate 1e-4 --output_dir $@

runs/countdown-steps-start: | $(VENV)/.package
	$(BIN)/python scripts/pretrain.py --output_dir $@

$(VENV)/.modebench: $(VENV)/.package
	$(INSTALL) --editable '.[modebench]'
	touch $@
