MODULES := . examples bench/peers internal/integration

LINT_VERSION := v2.15.0
LINT := $(CURDIR)/.bin/$(LINT_VERSION)/golangci-lint

# $(call each,COMMAND) runs COMMAND in every module and stops at the first failure.
each = @set -e; for m in $(MODULES); do echo "$$m: $(1)"; (cd $$m && $(1)); done

.PHONY: check fmt vet lint tidy race

check: fmt vet lint tidy race

fmt:
	gofmt -d .

vet:
	$(call each,go vet ./...)

lint: $(LINT)
	$(call each,$(LINT) run)

tidy:
	$(call each,go mod tidy -diff)

race:
	$(call each,go test -race ./...)

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
