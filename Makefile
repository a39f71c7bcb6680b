# Each target does its own set-up on a fresh Debian or Ubuntu machine.
PYTHON ?= python3

PACKAGES = libfaketime openssh-server rsync tcsh
PACKAGED_FILES = /usr/lib/*/faketime/libfaketime.so.1 /usr/sbin/sshd /usr/bin/rsync /usr/bin/tcsh
APT_INSTALL = test "$$(id -u)" = 0 && { apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(1); }

.PHONY: demo test test-release test-fast lint root packages clean

demo: .venv/installed
	.venv/bin/condor-hooks demo

# The short environments run while the one for the tests installs its packages and builds the testbed's roots.
test: root .venv/bin/tox packages
	.venv/bin/tox run-parallel --parallel all --parallel-live

test-release: root .venv/bin/tox packages
	.venv/bin/tox run-parallel --parallel all --parallel-live -- --release

test-fast: .venv/bin/tox packages
	.venv/bin/tox -e tests -- --ignore=tests/e2e

lint: .venv/bin/tox
	.venv/bin/tox -e lint

root:
	@test "$$(id -u)" = 0 || { echo "The testbed makes namespaces and needs root: sudo make $(MAKECMDGOALS)" >&2; exit 1; }

# The loopback tests start an sshd of their own. The marker file keeps Debian from running one as a service.
packages:
	@ls $(PACKAGED_FILES) >/dev/null 2>&1 \
	  || { { test -e /usr/sbin/sshd || install -D -m 644 /dev/null /etc/ssh/sshd_not_to_be_run; } 2>/dev/null \
	       && $(call APT_INSTALL,$(PACKAGES)); } \
	  || { echo "The tests need these packages: apt-get install $(PACKAGES)" >&2; exit 1; }

.venv/bin/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null \
	  || { $(call APT_INSTALL,python3-venv); } \
	  || { echo "Python 3.9 or newer is needed, with venv: apt-get install python3-venv" >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9) and "Python 3.9 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | .venv/bin/pip
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/bin/tox: | .venv/bin/pip
	.venv/bin/pip install --quiet tox

clean:
	rm -rf .venv .tox build dist test-logs *.egg-info
