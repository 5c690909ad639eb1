# Each experiment target is the `mi-emotions` command of the same name, and each variable one of its options.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Values reach the shell through the environment, so that spaces and quotes in them stay text.
option = $(if $(value $1),--$2 "$$$1")
OPTIONS = $(call option,MODEL,model) $(call option,OUT,out) $(call option,STUDY,study) \
	$(call option,STORIES,stories) $(call option,EMOTIONS,emotions) $(call option,RATINGS,ratings) \
	$(call option,TRIPLES,triples) $(call option,LAYER,layer) $(call option,POSITIONS,positions) \
	$(call option,DEVICE,device) $(call option,DTYPE,dtype) $(call option,SEED,seed) \
	$(call option,SAE,sae) $(call option,REPO,repo) $(if $(filter 1 yes true,$(PUBLIC)),--public)

COMMANDS := circumplex sae features flip patching steering all check compare publish
.PHONY: help $(COMMANDS) test bench docs format check-ci

help:
	@echo 'circumplex  how are emotions laid out?'
	@echo 'sae         train and grade a sparse autoencoder'
	@echo 'features    which of its features carry the emotions?'
	@echo 'flip        does the model track valence?'
	@echo 'patching    at what depth? POSITIONS=all runs the whole grid'
	@echo 'steering    move the emotion, and measure it'
	@echo 'all         all of the above, in order'
	@echo 'check       check the toolkit on a model'
	@echo 'compare     one page over all stored models'
	@echo 'publish     upload an SAE: REPO=owner/name, and PUBLIC=1 to make it public'
	@echo 'test, bench, docs, format, check-ci'
	@echo
	@echo 'Variables: MODEL OUT STUDY STORIES EMOTIONS RATINGS TRIPLES SAE LAYER DEVICE DTYPE SEED'

$(COMMANDS): .venv/installed
	@$(BIN)/mi-emotions $@ $(OPTIONS)

test: .venv/installed-dev
	$(BIN)/pytest -q

# steering-vectors asks for transformers 4, but runs on 5.
bench: .venv/installed-bench
	@$(PIP) --no-deps steering-vectors
	$(BIN)/python -m benchmarks.run $(call option,MODEL,model) $(call option,OUT,out) $(call option,DEVICE,device)

docs: .venv/installed
	$(BIN)/python docs/tables.py

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

check-ci: .venv/installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/pyright
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@echo 'Installing into .venv ...'
	@$(PYTHON) -m venv .venv
	@$(PIP) torch
	@$(PIP) --editable .
	@touch $@

.venv/installed-%: .venv/installed
	@$(PIP) --editable '.[$*]'
	@touch $@
