# PG lists the PostgreSQL major versions to run against; empty means the newest at hand.
PG ?=
# SUBSCRIBERS lists the versions that subscribe to each of those.
SUBSCRIBERS ?= $(PG)
# TESTFLAGS go to go test, as in TESTFLAGS=-race.
TESTFLAGS ?=
# BENCH is a pattern for the benchmarks to run.
BENCH ?= .

# Debian 12's packages for test-ecosystem and test-dist. make ecosystem-packages installs both lists.
# Node.js 20 and npm must be there already: Debian 12's are too old.
ECOSYSTEM_PACKAGES := barman chromium default-jdk-headless etcd-server libpostgresql-jdbc-java patroni \
	postgresql-15 postgresql-15-decoderbufs postgresql-15-wal2json prometheus prometheus-postgres-exporter python3-etcd \
	python3-psycopg2
DIST_PACKAGES := adduser bash-completion ca-certificates fish git lintian procps qemu-user systemd zsh
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)

# Go refuses to build in a checkout that git will not read, such as another user's.
ifeq ($(shell git rev-parse --git-dir 2>/dev/null),)
export GOFLAGS += -buildvcs=false
endif

.PHONY: build dist demo test test-units test-scenarios test-all test-failover test-losses test-lives test-sharing torture fuzz test-ecosystem test-dist ecosystem-packages bench bench-features lint clean

build:
	CGO_ENABLED=0 go build -trimpath -o bin/walrelay ./cmd/walrelay

# Takes VERSION, ARCHS, DIST and MAINTAINER; see docs/install.md.
dist:
	packaging/dist.sh

demo:
	@WALRELAY_TEST_PG=$(firstword $(PG)) go run ./integration/internal/demo

test: test-units test-scenarios

test-units:
	go test $(TESTFLAGS) ./cmd/... ./feedback/... ./protocol/... ./proxy/... ./spool/...

# Scenarios mostly wait, so more of them run at once than there are cores.
test-scenarios:
	for version in $(or $(PG),""); do \
		echo "scenarios on PostgreSQL $${version:-(the newest at hand)}"; \
		WALRELAY_TEST_PG=$$version WALRELAY_TEST_SUBSCRIBERS="$(SUBSCRIBERS)" \
			go test $(TESTFLAGS) -count=1 -parallel=4 -timeout=30m ./integration/... || exit; \
	done

test-all:
	$(MAKE) test PG="14 15 16 17 18"

test-failover:
	WALRELAY_TEST_FAILOVERS=20 WALRELAY_TEST_PG=$(firstword $(PG)) \
		go test $(TESTFLAGS) -count=1 -timeout=30m -run=TestFailoversUnderLoad -v ./integration

test-losses:
	WALRELAY_TEST_LOSSES=50 WALRELAY_TEST_SEED=$(SEED) WALRELAY_TEST_PG=$(firstword $(PG)) \
		go test $(TESTFLAGS) -count=1 -timeout=30m -run=TestRandomLossesOfTheRelay -v ./integration

# Plays HISTORIES random histories, with the seeds from SEED on; see docs/reliability.md.
test-lives:
	WALRELAY_TEST_PG=$(firstword $(PG)) WALRELAY_LIVES_SEED=$(SEED) WALRELAY_LIVES_HISTORIES=$(or $(HISTORIES),500) \
		go test $(TESTFLAGS) -count=1 -timeout=24h -run=TestLives -v ./integration/lives

# The same for histories of many consumers on shared feeds; see docs/development.md.
test-sharing:
	WALRELAY_TEST_PG=$(firstword $(PG)) WALRELAY_LIVES_SEED=$(SEED) WALRELAY_LIVES_HISTORIES=$(or $(HISTORIES),500) \
		go test $(TESTFLAGS) -count=1 -timeout=24h -run=TestSharing -v ./integration/lives

# Needs root and PostgreSQL 16 or later. It goes on until both TIME and FAULTS are reached; see docs/reliability.md.
torture:
	WALRELAY_TEST_PG=$(firstword $(PG)) WALRELAY_TORTURE_SEED=$(SEED) WALRELAY_TORTURE_TIME=$(TIME) WALRELAY_TORTURE_FAULTS=$(FAULTS) \
		WALRELAY_TORTURE_SOAK=$(SOAK) go test $(TESTFLAGS) -count=1 -tags=torture -timeout=24h -v ./integration/torture

# Each fuzz target in turn, for FUZZTIME.
FUZZTIME ?= 10m
fuzz:
	git grep --only-matching '^func Fuzz[A-Za-z]*' | while IFS=': ' read -r file _ target; do \
		go test $(TESTFLAGS) -run='^$$' -fuzz="^$$target$$" -fuzztime=$(FUZZTIME) ./$$(dirname $$file) || exit; \
	done

test-ecosystem:
	WALRELAY_TEST_PG=15 go test $(TESTFLAGS) -count=1 -tags=ecosystem -parallel=3 -timeout=20m -run=^TestEcosystem ./integration

# Needs root, to install the package and run systemd in namespaces of their own.
test-dist:
	WALRELAY_TEST_PG=$(firstword $(PG)) go test $(TESTFLAGS) -count=1 -tags=ecosystem -timeout=30m -run=^TestDist ./integration

# Debian starts the servers among these as services. The tests use none of those.
ecosystem-packages:
	$(SUDO) apt-get --quiet update
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes --no-install-recommends --no-upgrade install $(ECOSYSTEM_PACKAGES) $(DIST_PACKAGES)

bench:
	mkdir -p bin
	WALRELAY_TEST_PG=$(firstword $(PG)) WALRELAY_BENCH_OUT=$(CURDIR)/bin go test -run='^$$' -bench='$(BENCH)' -benchtime=1x -timeout=1h ./integration/bench

bench-features:
	WALRELAY_TEST_PG=$(firstword $(PG)) go test -run='^$$' -bench='$(BENCH)' -benchtime=1x -timeout=30m ./integration

lint: $(GOLANGCI_LINT)
	go vet ./...
	$(GOLANGCI_LINT) run

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	mv bin/golangci-lint $@

clean:
	rm -rf bin dist
