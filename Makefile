# Every target installs what it needs into .venv first. See docs/commands.md for DATA, MIX, RESUME, INIT and ARGS.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
# Passed through the environment, so that a path with spaces or quotes stays one argument.
export DATA MIX RESUME INIT
TRAIN_OPTIONS = $(if $(DATA),--data "$$DATA") $(if $(MIX),--mix "$$MIX") $(if $(RESUME),--resume "$$RESUME") $(if $(INIT),--init "$$INIT") $(ARGS)

TRAIN := $(addprefix train-,ddim ddpm mask-rcnn dcgan paper-ddim paper-ddpm paper-mask-rcnn)

.PHONY: demo install test test-gpu lint ui study benchmark bench $(TRAIN)

demo: $(INSTALLED)
	$(BIN)/syn2real run simulated --config experiments/demo.yaml --preset cpu --out runs/demo $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/test_gpu.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

study: $(INSTALLED)
	$(BIN)/syn2real study experiments/studies/paper.yaml --out runs/paper $(if $(DATA),--data "$$DATA") $(ARGS)

benchmark: $(INSTALLED)
	$(BIN)/syn2real study experiments/studies/benchmark.yaml --out runs/benchmark $(if $(DATA),--data "$$DATA") $(ARGS)
	$(if $(DATA),,$(BIN)/syn2real study experiments/studies/benchmark_reverse.yaml --out runs/benchmark-reverse $(ARGS))

# YOLO is under the AGPL, and is only timed, so it goes into a folder that nothing else imports from.
bench: $(INSTALLED)
	test -d .venv/yolo || $(BIN)/pip install --disable-pip-version-check --no-deps --target .venv/yolo 'ultralytics>=8.3,<9'
	PYTHONPATH="$(CURDIR)/.venv/yolo" $(BIN)/python experiments/benchmarks/bench.py $(if $(DATA),--data "$$DATA") $(ARGS)

ui: $(INSTALLED)
	$(BIN)/syn2real ui $(ARGS)

$(TRAIN): train-%: $(INSTALLED)
	$(BIN)/syn2real train experiments/$(subst -,_,$*).yaml $(TRAIN_OPTIONS)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "syn2real needs Python 3.14: make PYTHON=/path/to/python"; exit 1; }
	@# One that another Python made cannot be reused.
	@test "$$($(BIN)/python -V 2>/dev/null)" = "$$($(PYTHON) -V)" || rm -rf .venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
