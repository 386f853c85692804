# Needs Python 3.11 or newer: `make demo PYTHON=python3.12` picks one.
ifndef PYTHON
PYTHON = python3
# The tests prefer the distribution's build of the same version. It has profile-guided optimisation, which a default
# pyenv build lacks, and imports 30% faster.
SYSTEM_PYTHON = $(shell python3 -c 'import sys; print("/usr/bin/python%d.%d" % sys.version_info[:2])')
.venv-test/installed: PYTHON = $(shell $(SYSTEM_PYTHON) -c 'import ensurepip' 2> /dev/null && echo $(SYSTEM_PYTHON) || echo python3)
endif
# For benchmarks on a GPU: cuda or tensorrt.
DEVICE ?= cuda

# pip would compile on one core, and include the packages' own tests. Like pip, this ignores files that do not compile.
compile_packages = $(1)/bin/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.+/tests/' $(1)/lib || true

.PHONY: demo test test-fast test-bare install-bare lint test-gpu benchmark benchmark-gpu gpu

demo: .venv/installed
	.venv/bin/cxrd demo $(ARGS) $(FILMS)

# A third process uses the time in which the others wait for daemons. cxrd's workers add 10 to their niceness, up to 19,
# so the tests start at 18; otherwise they would starve each other's workers.
test: .venv-test/installed .venv-test/timm
	@# With PYTHONDONTWRITEBYTECODE set, each of several hundred subprocesses would compile cxrd again.
	.venv-test/bin/python -m compileall -q daemon export models tests/support
	nice -n 18 .venv-test/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: .venv-test/installed
	.venv-test/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m 'not slow and not gpu and not bare' $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

test-bare: .venv-test/installed install-bare
	CXRD_BARE=$(CURDIR)/.venv-bare .venv-test/bin/pytest -m bare tests/test_bare_install.py

install-bare:
	$(PYTHON) -m venv --clear .venv-bare
	.venv-bare/bin/pip install --no-compile '.[cpu]'
	$(call compile_packages,.venv-bare)

test-gpu: .venv-gpu/installed
	.venv-gpu/bin/pytest -m gpu $(ARGS)

benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks $(ARGS)

benchmark-gpu: .venv-gpu/installed
	.venv-gpu/bin/python -m benchmarks --device $(DEVICE) $(ARGS)

# ARGS go to the benchmarks.
gpu:
	$(MAKE) test-gpu ARGS=
	$(MAKE) benchmark-gpu

# These are outside site-packages, because transformers imports any torchvision that it finds, and PyPI's does not
# import beside a CPU build of PyTorch. See tests/support/timm_networks.py.
.venv-test/timm: .venv-test/installed
	rm -rf $@
	.venv-test/bin/pip install --no-deps --constraint constraints.txt --target $@ timm torchvision

.venv/installed: EXTRAS = cpu,export,http
.venv-test/installed: EXTRAS = cpu,export,hl7,http,ray,dev
.venv-benchmark/installed: EXTRAS = cpu,export,hl7,http,ray,dev,benchmark
.venv-gpu/installed: EXTRAS = gpu,export,hl7,http,ray,dev,benchmark

%/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cxrd needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install --no-compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	$(call compile_packages,$*)
	touch $@
