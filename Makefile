# Gets what is missing, then calls CMake. See docs/building.md.
CUDA ?= auto
VULKAN ?= auto
BUILD := build/release
PREFIX ?= /usr/local
ARGS := moe
DIST := build/dist
VENV := build/venv
TESTS := OFF

.PHONY: build run test test-library test-package wheel install clean
.NOTPARALLEL:

build:
	@scripts/require build $(if $(filter ON,$(TESTS)),test)
	@$(if $(filter OFF off 0,$(VULKAN)),,scripts/require vulkan $(if $(filter ON,$(TESTS)),vulkan-test) \
		$(if $(filter auto,$(VULKAN)),|| echo 'Going on without them; they are only for Vulkan.' >&2))
	@scripts/configure '$(CUDA)' --preset release -B '$(BUILD)' -DGATEFUSE_TESTS=$(TESTS) \
		-DGATEFUSE_VULKAN='$(VULKAN)' $(if $(GLSLC),-DGATEFUSE_GLSLC='$(GLSLC)') \
		$(if $(filter ON,$(TESTS)),-DPython3_EXECUTABLE='$(CURDIR)/$(VENV)/bin/python') $(CMAKE_FLAGS)
	@cmake --build '$(BUILD)' $(if $(JOBS),--parallel $(JOBS))

run: build
	'$(BUILD)/bin/gatefuse' $(ARGS)

test:
	@scripts/require package
	@$(MAKE) --no-print-directory test-library test-package TESTS=ON

# The wheel holds the library too, and ccache saves compiling it twice.
test-library test-package: export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
test-library test-package: export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(shell command -v ccache)
test-library test-package: export CCACHE_BASEDIR := $(CURDIR)

test-library:
	@scripts/python-tools $(VENV) tests/requirements.txt
	@$(MAKE) --no-print-directory build TESTS=ON
	ctest --test-dir '$(BUILD)' --output-on-failure --no-tests=error --parallel $(or $(JOBS),$$(nproc 2>/dev/null || echo 2)) $(CTEST_FLAGS)

test-package: build
	@scripts/require package
	@scripts/test-package $(VENV) '$(BUILD)' $(PYTEST_FLAGS)

wheel:
	@scripts/wheel build/manylinux '$(DIST)' $(CMAKE_FLAGS)

install: build
	cmake --install '$(BUILD)' --prefix '$(PREFIX)'

clean:
	rm -rf build
