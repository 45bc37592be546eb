# PG lists the PostgreSQL major versions to run against; empty means the newest at hand.
PG ?=
# TESTFLAGS go to go test, as in TESTFLAGS=-race.
TESTFLAGS ?=

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)

# Go refuses to build in a checkout that git will not read, such as another user's.
ifeq ($(shell git rev-parse --git-dir 2>/dev/null),)
export GOFLAGS += -buildvcs=false
endif

.PHONY: build demo test test-all test-failover test-ecosystem bench lint clean

build:
	CGO_ENABLED=0 go build -trimpath -o bin/walrelay ./cmd/walrelay

demo:
	@WALRELAY_TEST_PG=$(firstword $(PG)) go run ./integration/internal/demo

# Scenarios mostly wait, so more of them run at once than there are cores.
test:
	go test $(TESTFLAGS) ./cmd/... ./feedback/... ./protocol/... ./proxy/... ./spool/...
	for version in $(or $(PG),""); do \
		echo "scenarios on PostgreSQL $${version:-(the newest at hand)}"; \
		WALRELAY_TEST_PG=$$version WALRELAY_TEST_SUBSCRIBERS="$(PG)" \
			go test $(TESTFLAGS) -count=1 -parallel=4 -timeout=15m ./integration/... || exit; \
	done

test-all:
	$(MAKE) test PG="14 15 16 17 18"

test-failover:
	WALRELAY_TEST_FAILOVERS=20 WALRELAY_TEST_PG=$(firstword $(PG)) \
		go test $(TESTFLAGS) -count=1 -timeout=30m -run=TestFailoversUnderLoad -v ./integration

# Needs the package postgresql-15-wal2json.
test-ecosystem:
	WALRELAY_TEST_PG=15 go test $(TESTFLAGS) -count=1 -tags=ecosystem -run=Ecosystem ./integration

bench:
	WALRELAY_TEST_PG=$(firstword $(PG)) go test -run='^$$' -bench=. -benchtime=1x -timeout=30m ./integration

lint: $(GOLANGCI_LINT)
	go vet ./...
	$(GOLANGCI_LINT) run

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	mv bin/golangci-lint $@

clean:
	rm -rf bin
