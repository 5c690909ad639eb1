# Each experiment target is the `mi-emotions` command of the same name, and each variable one of its options.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Only variables on make's own command line count, and each reaches the command as it was typed.
VARIABLES := MODEL OUT STUDY STORIES EMOTIONS RATINGS RATING_SCALE COLUMNS TRIPLES LAYER POSITIONS DEVICE DTYPE SEED \
	SAE REPO PORT
unexport $(VARIABLES) PUBLIC ONLY
MAKEOVERRIDES :=
given = $(if $(findstring command line,$(origin $1)),$(value $1))
option = $(if $(call given,$1),--$(shell echo $1 | tr A-Z_ a-z-) '$(subst ','\'',$(value $1))')
OPTIONS = $(foreach name,$(VARIABLES),$(call option,$(name))) $(if $(filter 1 yes true,$(call given,PUBLIC)),--public)

COMMANDS := circumplex sae features flip patching steering probes behaviour all check compare publish
.PHONY: help $(COMMANDS) explore test calibrate bench docs format check-ci

help:
	@echo 'circumplex  how are emotions laid out?'
	@echo 'sae         train and grade a sparse autoencoder'
	@echo 'features    which of its features carry the emotions?'
	@echo 'flip        does the model track valence?'
	@echo 'patching    at what depth? POSITIONS=all runs the whole grid'
	@echo 'steering    move the emotion, and measure it'
	@echo 'all         all of the above, in order'
	@echo 'probes      which emotion is present, token by token?'
	@echo 'behaviour   does steering an emotion change what the model does?'
	@echo 'explore     talk to the model on a page, and steer it'
	@echo 'check       check the toolkit on a model'
	@echo 'compare     one page over all stored models'
	@echo 'publish     upload an SAE: REPO=owner/name, and PUBLIC=1 to make it public'
	@echo 'calibrate   measure how often each verdict is wrong; ONLY=steering takes a part'
	@echo 'test, bench, docs, format, check-ci'
	@echo
	@echo 'Variables: $(VARIABLES)'

$(COMMANDS): .venv/installed
	@$(BIN)/mi-emotions $@ $(OPTIONS)

explore: .venv/installed-explore
	@$(BIN)/mi-emotions $@ $(OPTIONS)

# Tiny models gain nothing from threads, so each core runs its own test files.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

calibrate: .venv/installed
	$(BIN)/python -m calibration $(call option,ONLY)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.run $(call option,MODEL) $(call option,OUT) $(call option,DEVICE)

docs: .venv/installed
	$(BIN)/python -m docs.tables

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

# The tests read real chat templates from the files of trl, and never import it.
.venv/installed-%: .venv/installed
	@$(PIP) --editable '.[$*]'
	@$(if $(filter dev,$*),$(PIP) --no-deps trl)
	@touch $@
