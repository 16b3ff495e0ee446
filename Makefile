# Each target sets up what it needs. To use an environment of your own: make demo PYTHON=python
VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
# The interpreters to create $(VENV) from, in order of preference.
INTERPRETERS ?= python3.14 python3.15 python3
PRINT_PATH := -c 'import sys; sys.version_info >= (3, 14) and print(sys.executable)' 2>/dev/null
ifeq ($(PYTHON),$(VENV)/bin/python)
RUNTIME := $(VENV)/runtime
TOOLS := $(VENV)/tools
ifeq ($(shell $(PYTHON) $(PRINT_PATH)),)
.PHONY: $(VENV)/pyvenv.cfg  # the environment is missing, broken or from an older Python
endif
endif
DEMO ?= runs/demo

.PHONY: demo test lint

# Words on pictures -> pre-training -> DB -> scores and pictures. Run it again to continue after a stop.
demo: $(RUNTIME) $(DEMO)/data/test/Label.txt
	$(PYTHON) pretrain.py --data $(DEMO)/data --out $(DEMO)/pretrain --arch resnet18 --image-size 128 \
	    --width 128 --heads 4 --text-length 8 --text-layers 1 --decoder-layers 2 --dropout 0 \
	    --steps 900 --batch-size 32 --lr 5e-4 --warmup 0.05 --log-every 50 --validate-every 300 --save-every 300
	$(PYTHON) finetune_db.py --backbone $(DEMO)/pretrain/ckpt.pt --data $(DEMO)/data --out $(DEMO)/db \
	    --steps 400 --batch-size 16 --log-every 50
	$(PYTHON) evaluate.py --checkpoint $(DEMO)/db/ckpt.pt --data $(DEMO)/data
	$(PYTHON) predict.py --checkpoint $(DEMO)/db/ckpt.pt --out $(DEMO)/found $(DEMO)/data/test
	@echo "Pictures to open: $(DEMO)/db/examples.jpg and $(DEMO)/found/overlays/"

$(DEMO)/data/test/Label.txt: | $(RUNTIME)
	rm -rf $(DEMO)/data
	$(PYTHON) synthesize.py --out $(DEMO)/data --images 12000 --test-share 0.02 --size 128 \
	    --distinct-words 24 --words-per-image 3 --text-height 18 32

test: $(TOOLS)
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(TOOLS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy .

# Each name is also tried from /, since pyenv and its like offer only the version in .python-version here.
$(VENV)/pyvenv.cfg:
	@for name in $(INTERPRETERS); do for directory in . /; do \
	    python=$$(cd $$directory && $$name $(PRINT_PATH)); \
	    if [ -n "$$python" ]; then echo "$$python -m venv --clear $(VENV)"; exec "$$python" -m venv --clear $(VENV); fi; \
	done; done; echo "error: Python 3.14 or later is required; tried $(INTERPRETERS)" >&2; exit 1

$(VENV)/runtime: $(VENV)/pyvenv.cfg requirements.txt
	$(PYTHON) -m pip install --quiet -r requirements.txt
	touch $@

$(VENV)/tools: $(VENV)/runtime pyproject.toml
	$(PYTHON) -m pip install --quiet -e ".[dev]"
	touch $@
