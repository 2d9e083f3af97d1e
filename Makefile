PYTHON ?= python3
export PYTHON
CASES ?= 50
# Without bytecode, every launch compiles parts of torch anew.
unexport PYTHONDONTWRITEBYTECODE

CPU := .venv
CUDA := .venv-cuda
GPU := .venv-gpu
BARE := .venv-bare
IN_CPU := PATH="$(CURDIR)/$(CPU)/bin:$$PATH"
IN_CUDA := PATH="$(CURDIR)/$(CUDA)/bin:$$PATH"
STACKS := $(foreach name,llamafactory axolotl trl oldest oldest-cuda oldest-zero,.venv-$(name)/stack)
ENGINES := dev,test-loops,transformers,deepspeed,bitsandbytes
CUDA_HEADERS := "nvidia-cuda-crt==13.0.*" "nvidia-cuda-cccl==13.0.*"

.PHONY: demo test test-cuda test-slurm test-package test-slow test-frameworks test-frameworks-quick soak gpu-check lint clean
.PHONY: test-frameworks-slurm test-promises-and-package soak-kills soak-epochs test-loops test-loops-quick
.PHONY: test-recovery test-recovery-quick test-loops-and-recovery soak-recoveries bench-recovery
.PHONY: self-test test-promises outside environments bench bench-overheads bench-plan bench-search bench-levers

demo: $(CPU)/ready
	$(IN_CPU) python examples/demo.py

test: $(CPU)/ready
	$(IN_CPU) pytest -n 2 -m "not slow"

test-promises: $(CPU)/ready
	$(IN_CPU) pytest tests/promises -n 2 --dist loadfile -m "not slow"

test-cuda: $(CUDA)/ready
	$(IN_CUDA) pytest tests/cuda -n 2 -m "not slow"

test-loops: $(CUDA)/ready
	$(IN_CUDA) pytest tests/loops -n 2

test-loops-quick: $(CUDA)/ready
	$(IN_CUDA) pytest tests/loops -n 2 -m "not slow"

test-recovery: $(CUDA)/ready
	$(IN_CUDA) pytest tests/recovery -n 2

test-recovery-quick: $(CUDA)/ready
	$(IN_CUDA) pytest tests/recovery -n 2 -m "not slow"

test-loops-and-recovery: $(CUDA)/ready
	$(IN_CUDA) pytest tests/recovery tests/loops -n 2 -m "not slow"

test-slurm: $(CUDA)/ready
	$(IN_CUDA) pytest tests/slurm -n 2 -m "not slow"

test-package: $(CPU)/ready
	$(IN_CPU) pytest tests/package -n 2 --dist loadfile -m "not slow"

# In one run, the files of one suite fill the time in which a worker would wait for the other's last file.
test-promises-and-package: $(CPU)/ready
	$(IN_CPU) pytest tests/promises tests/package -n 2 --dist loadfile -m "not slow"

test-slow: $(CPU)/ready $(CUDA)/ready
	$(IN_CPU) pytest tests/unit tests/cpu tests/promises tests/package -m slow
	$(IN_CUDA) pytest tests/cuda tests/slurm -m slow

test-frameworks: $(STACKS)
	$(IN_CUDA) pytest tests/frameworks -n 2

test-frameworks-quick: $(STACKS)
	$(IN_CUDA) pytest tests/frameworks -n 2 -m "not slow"

test-frameworks-slurm: $(STACKS)
	$(IN_CUDA) pytest tests/frameworks/test_slurm.py

# ONLY=WORDS picks cases, as pytest's -k does.
outside: .venv-outside/stack
	$(IN_CUDA) pytest tests/outside -v --durations=0 $(if $(ONLY),-k "$(ONLY)")

soak: soak-kills soak-epochs

soak-kills: $(CPU)/ready
	$(IN_CPU) pytest tests/soak/test_kills.py -n 2 --cases=$(CASES)

soak-epochs: $(CUDA)/ready
	$(IN_CUDA) pytest tests/soak/test_epochs.py -n 2 --cases=$(CASES)

soak-recoveries: $(CUDA)/ready
	$(IN_CUDA) pytest tests/soak/test_recoveries.py -n 2 --cases=30

# The tests run also when the self-test has failed, since they may tell why.
gpu-check: $(GPU)/ready
	export PATH="$(CURDIR)/$(GPU)/bin:$$PATH"; autofit doctor --self-test; status=$$?; \
	pytest tests/cuda --real-gpus && exit $$status

# On the emulator. Its checks of speed need an otherwise idle machine.
self-test: $(CUDA)/ready $(BARE)/ready
	$(IN_CUDA) python -m benchmarks.self_test

lint: $(CPU)/ready
	$(IN_CPU) ruff check .
	$(IN_CPU) ruff format --check .
	$(IN_CPU) mypy
	$(IN_CPU) lint-imports

bench: bench-overheads bench-plan bench-search bench-recovery bench-levers

bench-levers: .venv-trl/stack .venv-axolotl/stack
	$(IN_CUDA) python -m benchmarks.levers

bench-recovery: $(CUDA)/ready
	$(IN_CUDA) python -m benchmarks.recovery

bench-search: $(CUDA)/ready
	$(IN_CUDA) python -m benchmarks.simulated
	$(IN_CUDA) python -m benchmarks.peers
	$(IN_CUDA) python -m benchmarks.peers.sweeps
	$(IN_CUDA) python -m benchmarks.peers.released
	$(IN_CUDA) python -m benchmarks.loops

# RUNS and MODELS name published runs and their models' configs, which are not in this repository.
bench-plan: $(CUDA)/ready
	$(IN_CUDA) python -m benchmarks.reference_plans
	$(IN_CUDA) python -m benchmarks.reports
	$(IN_CUDA) python -m benchmarks.long_log
	$(IN_CUDA) python -m benchmarks.prediction_emulated
	$(if $(RUNS),$(IN_CUDA) python benchmarks/prediction.py "$(RUNS)" "$(MODELS)")

bench-overheads: $(CPU)/ready
	$(IN_CPU) python benchmarks/overheads.py
	$(IN_CPU) python benchmarks/sandbox.py
	$(IN_CPU) python benchmarks/scan.py
	$(IN_CPU) python benchmarks/coordination.py

environments: $(CUDA)/ready $(CPU)/ready $(STACKS)

clean:
	rm -rf $(CPU) $(CUDA) $(GPU) $(BARE) $(dir $(STACKS)) .venv-outside build

$(CPU)/ready: pyproject.toml
	REUSE_TORCH=1 scripts/make-env $(CPU) 2.13.0 dev,test-scripts,test-loops,transformers
	touch $@

# The emulator is built against this torch.
$(CUDA)/ready: pyproject.toml
	scripts/make-env $(CUDA) 2.14.1 $(ENGINES) liger-kernel $(CUDA_HEADERS)
	$(IN_CUDA) PYTHON=python tests/emulator/build.sh
	touch $@

$(GPU)/ready: pyproject.toml
	REUSE_TORCH=1 scripts/make-env $(GPU) 2.14.1 $(ENGINES) liger-kernel
	touch $@

# Only what the self-test may count on. The headers that its emulator needs are kept out of it.
$(BARE)/ready: pyproject.toml
	scripts/make-env $(BARE) 2.11.0 "" "transformers==5.17.*" "accelerate==1.15.*"
	$(BARE)/bin/python -m pip install --quiet --upgrade --target build/emulator-bare/headers $(CUDA_HEADERS)
	NOGPU_BUILD=build/emulator-bare PYTHON=$(BARE)/bin/python tests/emulator/build.sh
	touch $@

.venv-%/stack: tests/frameworks/stacks/%.txt $(CUDA)/ready
	scripts/make-stack $*
	touch $@
