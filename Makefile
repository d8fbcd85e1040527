# Each target installs what it needs in .venv. Any Python 3 with `venv` is enough to start.
PYTHON ?= python3
CORE_PYTHON ?= 3.15
SPEED ?= schedules adapters snapshots averaging data trainer commands logs audit choosing
ACCURACY ?= averaging_quality audit_accuracy predict find find_language
UV_VERSION := 0.14.1
UV := .venv-uv/bin/uv
BIN := .venv/bin
INSTALL_SPEC := pyproject.toml constraints.txt
# DeepSpeed publishes no wheel. With DS_BUILD_OPS=0, building it compiles nothing.
PIP_INSTALL := DS_BUILD_OPS=0 $(UV) pip install --quiet --only-binary :all: --no-binary lrkit,deepspeed
INSTALL := $(PIP_INSTALL) --constraint constraints.txt --python .venv

# uv installs no bytecode. Many container images set this variable, with which every process that
# a test starts would compile PyTorch and the other frameworks again.
unexport PYTHONDONTWRITEBYTECODE

# $(call install_torch,INSTALL_COMMAND): PyTorch's index has a build for this machine's
# accelerator, or a small CPU build. Where it is unreachable, the next install takes PyPI's.
install_torch = UV_HTTP_RETRIES=0 $(1) --torch-backend auto torch 2>/dev/null \
	|| echo "PyTorch's index is unreachable: installing PyPI's build, which includes CUDA on Linux."

.PHONY: setup test test-core lint demo bench accuracy docs constraints test-gpu bench-gpu

setup: .venv/installed-all

# The first three run concurrently, since installs wait for I/O and mypy uses one core.
test:
	$(MAKE) --jobs --no-print-directory lint docs test-core
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# On CORE_PYTHON, with the latest library releases: the core with no framework, then `lrkit train`.
test-core: CORE_INSTALL := $(PIP_INSTALL) --python .venv-core
test-core: $(UV)
	$(UV) venv --quiet --clear --python $(CORE_PYTHON) .venv-core
	$(CORE_INSTALL) --reinstall-package lrkit . --group test
	.venv-core/bin/pytest --quiet --numprocesses 2 tests/schedule tests/logs tests/audit tests/predict
	@$(call install_torch,$(CORE_INSTALL))
	$(CORE_INSTALL) '.[train]'
	.venv-core/bin/lrkit train --epochs 5 --out .venv-core/run

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/installed-train
	$(BIN)/lrkit compare --out runs/demo

bench: setup
	@set -e; for name in $(SPEED); do $(BIN)/python benchmarks/$$name.py; done

# These two install nothing: they run the source tree with PYTHON and its own CUDA build of PyTorch.
test-gpu:
	$(PYTHON) -c 'import torch; torch.cuda.init()'
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest tests/gpu

bench-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py

# The accuracy of average, audit, predict and find. Requires the data in ../shared.
accuracy: setup
	@set -e; for name in $(ACCURACY); do $(BIN)/python benchmarks/$$name.py; done

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --quiet --strict

constraints: $(UV)
	$(UV) pip compile --quiet --universal --upgrade --no-annotate --python-version 3.14 \
		--custom-compile-command 'make constraints' --output-file constraints.txt \
		pyproject.toml --extra all --group dev

# The interpreter starts in /, where pyenv does not see .python-version, which it may not have.
$(UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/pip install --quiet uv==$(UV_VERSION)

# uv finds or downloads the version in .python-version. Offline, a later Python serves, and the
# tests of Ray, Keras and TensorFlow skip.
.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv || $(UV) venv --quiet --clear --python ">=$$(cat $<)" .venv
	touch $@

.venv/installed-train: .venv/created $(INSTALL_SPEC) | $(UV)
	@$(call install_torch,$(INSTALL))
	$(INSTALL) --editable '.[train]'
	touch $@

.venv/installed-all: .venv/installed-train
	$(INSTALL) --editable '.[all]' --group dev
	touch $@
