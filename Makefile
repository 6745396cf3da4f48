PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
INSTALLED := .venv/installed
INSTALL := $(BIN)/pip install --quiet --no-compile --editable

# pip compiles no bytecode ahead, since most of Torch is never imported. Python keeps what is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint sanitize demo reference

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python is not instrumented, so ASan's runtime is preloaded; the compiler runs without it.
sanitize: $(READY)
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" CC="env -u LD_PRELOAD gcc" \
	TIGA_CFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 PYTHONMALLOC=malloc \
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest --capture=sys \
		tests/robustness/sanitized.py tests/visualize/test_extremes.py

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

reference: $(READY)
	$(BIN)/python tools/reference.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) ".[dev]"
	touch $@ $(INSTALLED)

# The demo needs none of the development packages, which are large.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@
